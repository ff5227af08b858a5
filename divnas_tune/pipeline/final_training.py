"""The final training of a search: its best config, with most of the time and all of one machine.

From scratch, the network is widened for that compute. On a backbone, the best model is fine-tuned end to end.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from divnas_tune.core.jobs import Result
from divnas_tune.core.search import Search
from divnas_tune.integration.ray.searcher import DiverseMBestSearcher
from divnas_tune.pipeline.model_selection import find_model_file
from divnas_tune.pipeline.reporting import Reporter, TrainingStatus, format_duration, track_training
from divnas_tune.pipeline.settings import TIMED_FULL_STEPS, SearchSettings
from divnas_tune.pipeline.tasks import get_last_line, submit_task
from divnas_tune.pipeline.time_allocation import compute_final_cost
from divnas_tune.report.rows import get_training_metrics
from divnas_tune.training import Dataset, Recipe
from divnas_tune.training.regularization import build_long_recipe
from divnas_tune.training.trial_spec import compute_short_score, get_signed_metric
from divnas_tune.utils.files import CACHE_NAME, MODEL_NAME

if TYPE_CHECKING:
    from divnas_tune.training import Model

MIN_SECONDS = 1.0


def run_final_training(
    output_directory: Path,
    settings: SearchSettings,
    dataset: Dataset,
    searcher: DiverseMBestSearcher,
    resources: dict[str, float],
    deadline: float | None,
    reporter: Reporter,
) -> None:
    """Train the best config of `searcher` with `resources` until the time `deadline`, or else for its planned time.

    The model replaces `model.safetensors` if it validates better. A failure is only reported, because the search's
    own models are still valid.
    """
    assert searcher.search
    best_result = _select_best_result(searcher.search, settings)
    if best_result is None:
        return
    trial_id = searcher.search.notes[best_result.job.id]["trial"]
    config = next(trial.config for trial in searcher.results if trial.trial_id == trial_id)
    model_paths = [output_directory / MODEL_NAME, find_model_file(output_directory, best_result)]
    task = submit_task(
        _train_final_model,
        resources,
        output_directory.absolute(),
        settings,
        dataset.drop_test_split(),
        config,
        [path.absolute() for path in model_paths if path and path.exists()],
        deadline,
    )
    try:
        for reference in task:
            event: Any = ray.get(reference)
            if isinstance(event, str):
                reporter.show_message(event)
            else:
                reporter.on_training_step(event)
    except ray.exceptions.RayError as error:
        reporter.show_message(f"The final training failed ({get_last_line(error)}).")


def build_final_recipe(settings: SearchSettings, dataset: Dataset, config: dict[str, Any]) -> Recipe:
    """Return the recipe with which the final training of `settings` trains `config` on `dataset`."""
    assert settings.final_plan
    width_scaler = replace(
        settings.width_scaler, compute_cost=compute_final_cost(settings.final_plan, dataset)
    )
    trial_spec = replace(settings, width_scaler=width_scaler).build_trial_spec(dataset)
    return build_long_recipe(trial_spec.build_full_recipe(config), dataset, settings.metric)


def _select_best_result(search: Search, settings: SearchSettings) -> Result | None:
    """Return the best full training of `search`, by the score of short trainings, which is less noisy."""

    def compute_score(result: Result) -> float:
        metrics = get_training_metrics(search, result.job)
        if settings.metric == "loss":
            return get_signed_metric(metrics, "loss")
        return compute_short_score(metrics[settings.metric], metrics["loss"])

    results = [result for result in search.results if result.ok and result.steps == settings.full_steps]
    return max(results, key=compute_score, default=None)


def _train_final_model(
    resources: dict[str, float],
    output_directory: Path,
    settings: SearchSettings,
    dataset: Dataset,
    config: dict[str, Any],
    model_paths: list[Path],
    deadline: float | None,
) -> Iterator[str | TrainingStatus]:
    """Run or resume the final training, and yield its messages and the status after each step."""
    from divnas_tune.integration.ray.training.trial import apply_resource_limits
    from divnas_tune.training import train
    from divnas_tune.training.checkpoints import CheckpointManager
    from divnas_tune.training.export.latency import enforce_latency_limit

    assert settings.final_plan
    device = apply_resource_limits(resources)
    cell = str(config["cell"])
    recipe = build_final_recipe(settings, dataset, config)
    if settings.max_latency_ms and settings.scales_widths:
        recipe = enforce_latency_limit(cell, dataset, recipe, settings.max_latency_ms, True).recipe
    initial_model = _find_initial_model(model_paths, cell, recipe)
    if initial_model:
        recipe = replace(recipe, width=initial_model.architecture["width"])
    seconds = settings.final_plan.seconds
    training = train(
        cell,
        dataset,
        steps=TIMED_FULL_STEPS,
        seconds=seconds,
        recipe=recipe,
        seed=settings.search_options["seed"],
        device=device,
    )
    if initial_model:
        training.model.load_state_dict(initial_model.state_dict())
    checkpoints = CheckpointManager(training, output_directory / CACHE_NAME)
    checkpoints.resume()
    if training.step == training.steps:
        return
    seconds = deadline - time.time() if deadline else seconds * (1 - training.step / training.steps)
    seconds = max(seconds, MIN_SECONDS)
    training.set_remaining_seconds(seconds)
    action = "Fine-tuning the best model" if recipe.has_backbone else "Training the best network"
    yield f"{action} for {format_duration(seconds)}: {training.model.describe()}"

    for status in track_training(training):
        if not math.isfinite(status.metrics["loss"]):
            raise RuntimeError(f"it diverged at step {status.step}")
        if status.step < status.step_count:
            checkpoints.save_if_due()
            yield status
            continue
        # Only the last step may replace the best model. The maximum over all steps would overfit the validation split.
        is_best = training.model.save_if_best(str(output_directory / MODEL_NAME), settings.metric)
        checkpoints.save()  # A resume then finds that this training has ended.
        yield status
        if not is_best:
            yield (
                f"That model is discarded: an earlier one did better on the {len(dataset.validation):,} validation "
                "images. If those are few, that may be sampling error; --val gives more."
            )


def _find_initial_model(model_paths: list[Path], cell: str, recipe: Recipe) -> Model | None:
    """Return the first model of `model_paths` that has the network of `cell` and `recipe`, or a wider one."""
    from divnas_tune.training.model import load_model

    for model in map(load_model, model_paths):
        expected_values = {name: value for name, value in recipe.architecture.items() if value is not None}
        is_wide_enough = model.architecture["width"] >= expected_values.pop("width", 0)
        if model.cell == cell and is_wide_enough and expected_values.items() <= model.architecture.items():
            return model
    return None
