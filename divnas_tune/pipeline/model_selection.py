"""Selects the final model of a search, and builds the content of `result.json`.

The functions import torch only when they are called, so that a search starts faster.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np

from divnas_tune.core.acquisition.pareto import find_pareto_front
from divnas_tune.core.jobs import Result
from divnas_tune.core.search import Search
from divnas_tune.integration.ray.error_classification import is_out_of_memory_error
from divnas_tune.pipeline.evaluation import (
    ModelEntry,
    describe_dataset,
    describe_model,
    evaluate_on_test_split,
)
from divnas_tune.pipeline.migrations import FIRST_VERSION_WITH_VALIDATED_MODEL
from divnas_tune.pipeline.settings import TRADE_OFF_OBJECTIVE_KEYS, SearchSettings
from divnas_tune.report.rows import get_training_metrics
from divnas_tune.training import Dataset
from divnas_tune.training.trial_spec import compute_ranking_key, get_signed_metric
from divnas_tune.utils.files import (
    BASELINE_NAME,
    EXPERIMENT_NAME,
    FRONT_NAME,
    MODEL_NAME,
    resolve_checkpoint_path,
    write_atomically,
)


def revalidate_saved_model(
    output_directory: Path, settings: SearchSettings, dataset: Dataset, device: str | None
) -> None:
    """Validate the best model in `output_directory` on `dataset`, if the format of `settings` requires it.

    The record of such a model is otherwise not comparable with those of new models.
    """
    model_path = output_directory / MODEL_NAME
    if settings.format_version >= FIRST_VERSION_WITH_VALIDATED_MODEL or not model_path.exists():
        return
    from divnas_tune.training.devices import resolve_device
    from divnas_tune.training.model import load_model

    model = load_model(model_path).to(resolve_device(device))
    model.record.setdefault("steps", settings.full_steps)
    model.validate(dataset.validation, settings.full_recipe.balanced)
    model.save(model_path)


def select_final_model(
    output_directory: Path, settings: SearchSettings, dataset: Dataset, search: Search, device: str | None
) -> dict[str, Any]:
    """Copy the best model of `search` to `model.safetensors`, and return the content of `result.json`.

    Selection uses only the validation split of `dataset`. The test split is read afterwards, to evaluate the saved
    files in `output_directory` on `device`. Raises `RuntimeError` if no full training succeeded.
    """
    from divnas_tune.training.devices import resolve_device
    from divnas_tune.training.model import load_model

    _check_has_full_result(search)
    searched_entries = _list_searched_models(output_directory, settings, search)
    baseline_entry = None
    baseline_entries = []
    if (output_directory / BASELINE_NAME).exists():
        baseline_entry = {
            **describe_model(load_model(output_directory / BASELINE_NAME)),
            "model": BASELINE_NAME,
        }
        baseline_entries.append(baseline_entry)
    if saved_entry := _describe_saved_model_if_best(
        output_directory, settings, search, searched_entries + baseline_entries
    ):
        searched_entries.insert(0, saved_entry)

    front = _select_front(searched_entries + baseline_entries, settings)
    best_entry = front[0]
    is_baseline_best = best_entry is baseline_entry
    comparison_entry = next(iter(searched_entries), None) if is_baseline_best else baseline_entry
    evaluated_entries = list(front)
    if comparison_entry and comparison_entry not in front:
        evaluated_entries.append(comparison_entry)
    evaluations = []
    for entry in evaluated_entries:
        model = load_model(output_directory / entry["model"]).to(resolve_device(device))
        evaluation = evaluate_on_test_split(model, dataset)
        entry.update(evaluation.accuracies)
        evaluations.append(evaluation)
    write_atomically(output_directory / MODEL_NAME, (output_directory / best_entry["model"]).read_bytes())

    models: dict[str, Any] = {"best": best_entry, "front": front, "baseline": baseline_entry}
    if is_baseline_best and comparison_entry:
        models["searched"] = comparison_entry
    return {**models, **evaluations[0].class_metrics, **_describe_search(settings, dataset, search)}


def _check_has_full_result(search: Search) -> None:
    if search.best is not None and search.best.steps == search.options.steps[-1]:
        return
    errors = [result.error for result in search.results if not result.ok]
    detail = f"The last error: {errors[-1]}" if errors else "Give it more time with divnas resume --time"
    raise RuntimeError(f"no full training succeeded. {detail}")


def _list_searched_models(
    output_directory: Path, settings: SearchSettings, search: Search
) -> list[ModelEntry]:
    """Return an entry for each Pareto-optimal full training among those whose model files still exist."""
    from divnas_tune.training.model import load_model

    model_paths = {
        result: path
        for result in search.results
        if result.ok
        and result.steps == search.options.steps[-1]
        and (path := find_model_file(output_directory, result)) is not None
    }
    results = list(model_paths)
    signs = search.options.signs
    objective_values = np.array([result.values for result in results]).reshape(len(results), len(signs))
    entries = []
    for index in find_pareto_front(objective_values * signs):
        result = results[index]
        model_path = model_paths[result]
        entry = {"steps": result.steps, "accuracy": result.value, **describe_model(load_model(model_path))}
        trial_latency_ms = get_training_metrics(search, result.job).get("latency_ms", math.inf)
        entry["latency_ms"] = min(entry["latency_ms"], trial_latency_ms)
        relative_path = model_path.relative_to(output_directory).as_posix()
        if settings.trade_off:
            relative_path = _copy_to_front_directory(output_directory, model_path, f"trial-{result.job.id}")
        entries.append({**entry, "trial": result.job.id, "model": relative_path})
    return entries


def _describe_saved_model_if_best(
    output_directory: Path, settings: SearchSettings, search: Search, other_entries: list[ModelEntry]
) -> ModelEntry | None:
    """Return an entry for `model.safetensors` if it beats all `other_entries`.

    That file holds the best model so far, which may come from the final training or from an intermediate step.
    """
    from divnas_tune.training.model import load_model

    model_path = output_directory / MODEL_NAME
    if not model_path.exists():
        return None
    model = load_model(model_path)
    if not all(
        compute_ranking_key(model.record, settings.metric) > compute_ranking_key(entry, settings.metric)
        for entry in other_entries
    ):
        return None
    relative_path = MODEL_NAME
    if settings.trade_off:
        stem = f"best-of-{len(search.results)}-trials"
        relative_path = _copy_to_front_directory(output_directory, model_path, stem)
    return {**describe_model(model), "model": relative_path}


def find_model_file(output_directory: Path, result: Result) -> Path | None:
    """Return the model file of the full training `result`. The user may have removed the trials' directory."""
    candidate_paths = [
        resolve_checkpoint_path(output_directory / EXPERIMENT_NAME, str(result.checkpoint)) / MODEL_NAME,
        output_directory / FRONT_NAME / f"trial-{result.job.id}.safetensors",
    ]
    return next(filter(Path.is_file, candidate_paths), None)


def _copy_to_front_directory(output_directory: Path, model_path: Path, stem: str) -> str:
    """Copy `model_path` to a file that outlasts the trials' directory, and return the copy's relative path."""
    (output_directory / FRONT_NAME).mkdir(exist_ok=True)
    relative_path = f"{FRONT_NAME}/{stem}.safetensors"
    write_atomically(output_directory / relative_path, model_path.read_bytes())
    return relative_path


def _select_front(entries: list[ModelEntry], settings: SearchSettings) -> list[ModelEntry]:
    """Return the Pareto front of `entries`, best metric first.

    A tie goes to the earlier entry, so the baseline, which comes last, has to be strictly better.
    """
    cost_keys = []
    if settings.trade_off:
        cost_keys.append(TRADE_OFF_OBJECTIVE_KEYS[settings.trade_off].removeprefix("full_"))
    objective_scores = [
        [get_signed_metric(entry, settings.metric), *(-entry[key] for key in cost_keys)] for entry in entries
    ]
    return [entries[index] for index in find_pareto_front(np.array(objective_scores))]


def _describe_search(settings: SearchSettings, dataset: Dataset, search: Search) -> dict[str, Any]:
    """Return the keys of `result.json` that describe the search as a whole."""
    results = search.results
    return {
        "metric": settings.metric,
        "out_of_memory": sum(is_out_of_memory_error(result.error) for result in results),
        **describe_dataset(dataset),
        "classes": dataset.classes,
        "trials": len(results),
        "failed": sum(not result.ok for result in results),
        "images_per_second": {
            "short": _compute_throughput(search, dataset, search.options.steps[0]),
            "full": _compute_throughput(search, dataset, search.options.steps[-1]),
        },
    }


def _compute_throughput(search: Search, dataset: Dataset, steps: int) -> float:
    """Return the training images per second of one uninterrupted trial of `steps`, setup and validation included."""
    results = [
        result
        for result in search.results
        if result.ok
        and result.seconds
        and result.steps == steps == (result.reports or 0) - result.job.resume_step
    ]
    if not results:
        return 0.0
    epochs = sum(get_training_metrics(search, result.job).get("epochs", steps) for result in results)
    return round(epochs * len(dataset.train) / sum(result.seconds or 0 for result in results), 1)
