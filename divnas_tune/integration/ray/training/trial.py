"""Runs a trial of the built-in training in a Ray worker."""

import gc
import math
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from ray import tune
from ray.tune.search.repeater import TRIAL_INDEX

from divnas_tune.integration.ray.error_classification import is_out_of_memory_error
from divnas_tune.integration.ray.internals import get_experiment_storage
from divnas_tune.integration.ray.result_parsing import SCORE_KEY, STARTUP_SECONDS_KEY
from divnas_tune.integration.ray.steps import STEPS_RUN_KEY
from divnas_tune.integration.ray.training.gpus import UnusableDeviceError, describe_unusable_gpu
from divnas_tune.training import Dataset, Recipe, Training, train
from divnas_tune.training.checkpoints import CheckpointManager
from divnas_tune.training.devices import describe_device, resolve_device
from divnas_tune.training.export.latency import LatencyLimitError, enforce_latency_limit
from divnas_tune.training.memory import compute_usable_memory
from divnas_tune.training.metrics import METRICS
from divnas_tune.training.recipes import get_default_steps
from divnas_tune.training.trial_spec import TrialSpec
from divnas_tune.utils.files import MODEL_NAME
from divnas_tune.utils.temporary_directory import create_scratch_directory

WEIGHTS_NAME = "weights.safetensors"
"""The checkpoint of a short training that can be continued. It omits any backbone."""
_CONFIG_KEYS = {"cell", "steps", "full", "seed", "lr", TRIAL_INDEX, *(field.name for field in fields(Recipe))}
"""The config keys that every trial reads."""


class _NetworkPlan(NamedTuple):
    """The `recipe` of a trial, and the `statistics` to report for its network and for the full-size one."""

    recipe: Recipe
    statistics: dict[str, Any]


def run_trial(
    config: dict[str, Any],
    dataset: Dataset,
    cpu_spec: TrialSpec,
    gpu_spec: TrialSpec,
    import_start_time: float | None,
) -> None:
    """Train `config["cell"]` on `dataset` and report each step to Tune.

    The trial follows `gpu_spec` if it has a GPU, and `cpu_spec` otherwise. `import_start_time` is the value of
    `time.monotonic()` before this module was imported, or None if an earlier trial imported it.
    """
    if "cell" not in config:
        raise ValueError("the config has no cell to train; add 'cell': divnas_tune.cells() to it")
    device = apply_resource_limits(tune.get_context().get_trial_resources().required_resources)
    spec = gpu_spec if device.type == "cuda" else cpu_spec
    is_full = bool(config.get("full"))
    _warn_about_unused_keys(config, spec)
    startup_seconds = time.monotonic() - import_start_time if import_start_time else 0.0
    spec.countdown.start()
    try:
        plan = _plan_network(config, dataset, spec)
        training = train(
            config["cell"],
            dataset,
            steps=config.get("steps", get_default_steps(dataset, plan.recipe).short),
            seconds=spec.get_trial_seconds(is_full),
            recipe=plan.recipe,
            seed=config.get("seed", spec.seed) + config.get(TRIAL_INDEX, 0),
            device=device,
        )
        statistics = {
            **plan.statistics,
            STARTUP_SECONDS_KEY: startup_seconds,
            "device": describe_device(device),
        }
        _train_and_report(training, spec, is_full, statistics)
    except LatencyLimitError as error:
        _report_failure("too slow", error)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory_error("".join(traceback.format_exception_only(error))):
            raise
        _report_failure("out of memory", error)


def apply_resource_limits(resources: Mapping[str, float]) -> torch.device:
    """Limit torch to the threads and the GPU memory in `resources`, and return the device to train on.

    Ray's resources are logical, and it does not enforce them. A trial that requested no GPU still sees them all.
    """
    torch.set_num_threads(max(1, int(resources.get("CPU", 1))))
    gpu_share = resources.get("GPU", 0)
    if not gpu_share:
        return torch.device("cpu")
    try:
        device = resolve_device("cuda")
    except ValueError as error:
        raise UnusableDeviceError(describe_unusable_gpu(error)) from None
    gc.collect()  # In a reused worker, the previous training may still hold the memory of its CUDA graph.
    torch.cuda.empty_cache()
    gpu_memory = torch.cuda.get_device_properties(device).total_memory
    memory_fraction = compute_usable_memory(gpu_memory, gpu_share) / gpu_memory if gpu_share < 1 else 1.0
    torch.cuda.set_per_process_memory_fraction(memory_fraction)
    return device


def _warn_about_unused_keys(config: Mapping[str, Any], spec: TrialSpec) -> None:
    unused_keys = config.keys() - _CONFIG_KEYS
    if spec.width_scaler:
        unused_keys.discard("size")
    if unused_keys:
        warnings.warn(
            f"the built-in training does not use {', '.join(sorted(unused_keys))} in the config", stacklevel=1
        )


def _plan_network(config: dict[str, Any], dataset: Dataset, spec: TrialSpec) -> _NetworkPlan:
    cell = config["cell"]
    full_recipe = spec.build_full_recipe(config)
    statistics: dict[str, Any] = {}
    if spec.should_measure_latency:
        latency_result = enforce_latency_limit(
            cell, dataset, full_recipe, spec.max_latency_ms, can_reduce_width=bool(spec.width_scaler)
        )
        full_recipe = latency_result.recipe
        statistics["latency_ms"] = latency_result.latency_ms
    recipe = spec.build_recipe(config, full_recipe)
    trial_cost = recipe.compute_model_cost(cell, dataset)
    full_cost = full_recipe.compute_model_cost(cell, dataset)
    statistics |= {
        "params": trial_cost.params,
        "multiply_adds": trial_cost.multiply_adds,
        "full_params": full_cost.params,
        "full_multiply_adds": full_cost.multiply_adds,
    }
    return _NetworkPlan(recipe, statistics)


def _train_and_report(training: Training, spec: TrialSpec, is_full: bool, statistics: dict[str, Any]) -> None:
    """Run `training` from its last checkpoint, if any, and add `statistics` to the report of each step."""
    if spec.continues_short_trainings:
        _load_short_training(training)
    storage = get_experiment_storage()
    checkpoint_manager = CheckpointManager(training, f"{storage.directory}/unfinished", storage.filesystem)
    if checkpoint_manager.resume() and training.seconds and spec.seconds:
        planned_seconds = spec.seconds.get_seconds(is_full)
        remaining_fraction = 1 - training.step / training.steps
        training.set_remaining_seconds(min(training.seconds, planned_seconds * remaining_fraction))
    for step_metrics in training:
        report = {
            **step_metrics,
            **statistics,
            **training.model.architecture,
            SCORE_KEY: spec.compute_score(step_metrics, is_full),
            STEPS_RUN_KEY: training.step,
        }
        if spec.best_model_path and (spec.saves_every_step or (is_full and training.step == training.steps)):
            training.model.save_if_best(spec.best_model_path, spec.metric)
        if training.step < training.steps:
            checkpoint_manager.save_if_due()
            tune.report(report)
            continue
        checkpoint_manager.remove()
        if is_full:
            _report_with_file(report, MODEL_NAME, training.model.save)
        elif spec.continues_short_trainings:
            weights = {
                name: tensor.contiguous() for name, tensor in training.model.network.state_dict().items()
            }
            _report_with_file(report, WEIGHTS_NAME, partial(safetensors.torch.save_file, weights))
        else:
            tune.report(report)
        return


def _load_short_training(training: Training) -> None:
    """Start `training` from the weights of the short training that it promotes, if they exist and fit."""
    checkpoint = tune.get_checkpoint()
    if checkpoint is None:
        return
    with checkpoint.as_directory() as directory:
        path = Path(directory, WEIGHTS_NAME)
        weights = safetensors.torch.load_file(path) if path.exists() else {}
    network = training.model.network
    # A latency limit may have given the two trials different widths.
    if _get_shapes(weights) == _get_shapes(network.state_dict()):
        network.load_state_dict(weights)


def _get_shapes(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _report_with_file(report: dict[str, Any], file_name: str, write: Callable[[Path], None]) -> None:
    """Send the last `report` with a checkpoint that holds `file_name`, which `write` creates."""
    with create_scratch_directory() as scratch_directory:
        checkpoint_directory = scratch_directory / "model"
        checkpoint_directory.mkdir()
        write(checkpoint_directory / file_name)
        tune.report(report, checkpoint=tune.Checkpoint.from_directory(checkpoint_directory))


def _report_failure(reason: str, error: Exception) -> None:
    """Report a cell that exceeds its memory or its latency limit. If the trial raised `error`, so would `tune.run`."""
    nan_metrics = dict.fromkeys([*METRICS, SCORE_KEY], math.nan)
    tune.report({**nan_metrics, "failure": f"{reason}: {str(error)[:200]}"})
