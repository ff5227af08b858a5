"""Trains one cell in full, with checkpoints from which the same request resumes after an interruption."""

import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from divnas_tune.pipeline.evaluation import describe_dataset, describe_model, evaluate_on_test_split
from divnas_tune.pipeline.output_directory import (
    build_default_directory,
    check_directory_unused,
    check_outside_datasets,
    lock_directory,
    read_output_file,
)
from divnas_tune.pipeline.reporting import Reporter, format_duration, track_training
from divnas_tune.pipeline.requests import TrainRequest
from divnas_tune.pipeline.serialization import read_training_spec, write_training_spec
from divnas_tune.pipeline.settings import TrainingSpec
from divnas_tune.pipeline.training_defaults import resolve_training
from divnas_tune.training import Dataset, Model, load_model, train
from divnas_tune.training.checkpoints import CheckpointManager
from divnas_tune.training.devices import describe_device, resolve_device
from divnas_tune.training.distributed import get_rank, run_data_parallel
from divnas_tune.utils.files import MODEL_NAME, RESULT_NAME, TRAINING_NAME, write_json
from divnas_tune.utils.validation import check_count

CHECKPOINT_DIRECTORY_NAME = "unfinished"
TRAINING_TIME_FRACTION = 0.98
"""The fraction of a time limit that is spent on training, before `FINALIZATION_SECONDS` are subtracted."""
FINALIZATION_SECONDS = 1.5
"""For saving the model and measuring its latency."""
TIMED_IMAGE_COUNT = 16


class TrainingOutcome(NamedTuple):
    """A finished training."""

    spec: TrainingSpec
    result: dict[str, Any]
    """The content of `result.json`."""


def run_training(request: TrainRequest, reporter: Reporter) -> TrainingOutcome:
    """Run or resume the training that `request` describes, and send its progress to `reporter`.

    Raises `ValueError` for invalid input, and `RuntimeError` if the training diverges.
    """
    worker_count = check_count("--workers", request.worker_count)
    device = resolve_device(request.device)
    _check_gpu_count(worker_count, device)
    if request.time_limit and (request.steps is not None or worker_count > 1):
        raise ValueError("--time sets the training's length on one worker; omit --steps and --workers")
    unfinished_spec = _read_unfinished_spec(request.output_directory)
    dataset, spec = resolve_training(request, unfinished_spec, device=device)
    if spec.recipe.batch_size < 2 * worker_count:
        raise ValueError(f"--workers {worker_count} needs a --batch-size of {2 * worker_count} or more")

    output_directory = request.output_directory or build_default_directory(dataset.name)
    check_outside_datasets(output_directory, dataset.name, request.dataset.validation, request.dataset.test)
    _check_directory_available(output_directory)
    with lock_directory(output_directory):
        # Another process may have used the directory while the data set was loading.
        _check_directory_available(output_directory)
        _check_matches_unfinished_training(output_directory, spec)
        write_training_spec(output_directory, spec)
        reporter.on_resumable(output_directory)
        reporter.on_dataset_loaded(dataset)
        length = format_duration(request.time_limit) if request.time_limit else f"{spec.steps} steps"
        reporter.show_message(
            f"Training {spec.cell_string} for {length} on {describe_device(device)}. Output: {output_directory}"
        )
        deadline = request.started_at + request.time_limit if request.time_limit else None
        run_data_parallel(
            _run_worker, worker_count, device, spec, dataset, output_directory, deadline, reporter
        )
    return TrainingOutcome(spec, read_output_file(output_directory, RESULT_NAME))


def _check_gpu_count(worker_count: int, device: torch.device) -> None:
    """Raise `ValueError` unless each of several workers on CUDA can have a separate GPU."""
    if worker_count == 1 or device.type != "cuda":
        return
    if device.index is not None or worker_count > torch.cuda.device_count():
        raise ValueError(
            f"--workers {worker_count} needs one GPU per worker, and there are {torch.cuda.device_count()}; "
            "use fewer workers, and select the GPUs with CUDA_VISIBLE_DEVICES"
        )


def _check_directory_available(output_directory: Path) -> None:
    """Raise `ValueError` if `output_directory` contains a run other than an unfinished training."""
    if (output_directory / RESULT_NAME).exists() or not (output_directory / TRAINING_NAME).exists():
        check_directory_unused(output_directory)


def _read_unfinished_spec(output_directory: Path | None) -> TrainingSpec | None:
    """Return the spec of the training in `output_directory`, if that training has a checkpoint."""
    if output_directory is None or not any(
        output_directory.glob(f"{CHECKPOINT_DIRECTORY_NAME}/*.safetensors")
    ):
        return None
    return read_training_spec(output_directory)


def _check_matches_unfinished_training(output_directory: Path, spec: TrainingSpec) -> None:
    """Raise `ValueError` if `output_directory` has a checkpoint of a training other than `spec`."""
    unfinished_spec = _read_unfinished_spec(output_directory)
    if unfinished_spec is None or unfinished_spec == spec:
        return
    difference = (
        "with other settings" if unfinished_spec.fingerprint == spec.fingerprint else "on other images"
    )
    raise ValueError(
        f"{output_directory} contains an unfinished training {difference}; repeat them, or choose another --out"
    )


def _run_worker(
    device: torch.device,
    spec: TrainingSpec,
    dataset: Dataset,
    output_directory: Path,
    deadline: float | None,
    reporter: Reporter,
) -> None:
    """Train in one process of the data-parallel group. Only rank 0 reports and writes files."""
    is_main_process = get_rank() == 0
    training = train(
        spec.cell_string,
        dataset,
        steps=spec.steps,
        seconds=1 if deadline else None,  # A placeholder: the actual duration is set after resuming.
        recipe=spec.recipe,
        seed=spec.seed,
        device=device,
    )
    checkpoints = CheckpointManager(training, output_directory / CHECKPOINT_DIRECTORY_NAME)
    if checkpoints.resume() and is_main_process:
        reporter.show_message(f"Resuming from step {training.step}.")
    if deadline:
        training_seconds = TRAINING_TIME_FRACTION * (deadline - time.time()) - FINALIZATION_SECONDS
        training_seconds -= _estimate_test_seconds(training.model, dataset)
        training.set_remaining_seconds(max(training_seconds, 1))

    for status in track_training(training):
        is_last_step = status.step == status.step_count
        if math.isnan(status.metrics["train_loss"]) or (
            is_last_step and math.isnan(status.metrics["accuracy"])
        ):
            raise RuntimeError(f"training diverged at step {status.step}; lower --learning-rate")
        if not is_main_process:
            continue
        if not is_last_step:
            checkpoints.save_if_due()
        reporter.on_training_step(status)

    if is_main_process:
        training.model.save(output_directory / MODEL_NAME)
        _write_result(output_directory, dataset, device)
        checkpoints.remove()


def _estimate_test_seconds(model: Model, dataset: Dataset) -> float:
    """Return the seconds that `model` will need for the test split of `dataset`, by timing some training images."""
    images = dataset.train.images[:TIMED_IMAGE_COUNT]
    model.logits(images)  # The first call prepares the kernels.
    start_time = time.perf_counter()
    model.logits(images).cpu()
    return (time.perf_counter() - start_time) * len(dataset.test) / len(images)


def _write_result(output_directory: Path, dataset: Dataset, device: torch.device) -> None:
    """Write `result.json`. The model is reloaded, so that the figures are those of the saved file."""
    model = load_model(output_directory).to(device)
    evaluation = evaluate_on_test_split(model, dataset)
    best_entry = {**describe_model(model), **evaluation.accuracies}
    write_json(
        output_directory / RESULT_NAME,
        {"best": best_entry, **evaluation.class_metrics, **describe_dataset(dataset)},
    )
