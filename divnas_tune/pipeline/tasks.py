"""Submits the pipeline's Ray tasks, and holds the one that computes the inputs that all trials share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from divnas_tune.pipeline.reporting import Reporter
from divnas_tune.pipeline.settings import SearchSettings
from divnas_tune.training import Dataset, Recipe


def submit_task(task: Callable[..., Any], resources: dict[str, float], *arguments: Any) -> Any:
    """Run `task` in a worker that reserves `resources`. It receives them, under Ray's keys, and `arguments`.

    Return a reference to its result, or if it is a generator, an iterator of references to its items.
    """
    # A worker holds its CUDA context and cached memory until it exits. On the CPU, 0 lets the next task reuse it.
    max_calls = 1 if resources["gpu"] else 0
    remote_task = ray.remote(num_cpus=resources["cpu"], num_gpus=resources["gpu"], max_calls=max_calls)(task)
    return remote_task.remote({"CPU": resources["cpu"], "GPU": resources["gpu"]}, *arguments)


def get_last_line(error: BaseException) -> str:
    """Return the last line of the message of `error`. That of a task's error starts with a traceback."""
    return str(error).strip().splitlines()[-1]


def compute_shared_inputs(
    settings: SearchSettings, dataset: Dataset, resources: dict[str, float], reporter: Reporter
) -> None:
    """Fill the cache of `dataset` for each resolution of `settings`, so that no trial spends its time on that."""
    resolutions = settings.list_resolutions()
    if dataset.backbone:
        reporter.show_message(
            f"Computing the feature maps of {dataset.backbone.name} at {', '.join(map(str, resolutions))} pixels."
        )
    elif all(resolution >= min(dataset.image_size) for resolution in resolutions):
        return
    recipes = [replace(settings.full_recipe, resolution=resolution) for resolution in resolutions]
    try:
        ray.get(submit_task(_prepare_all_inputs, resources, dataset.drop_test_split(), recipes))
    except ray.exceptions.RayError as error:
        raise RuntimeError(f"the trials' inputs could not be computed: {get_last_line(error)}") from error


def _prepare_all_inputs(resources: dict[str, float], dataset: Dataset, recipes: list[Recipe]) -> None:
    from divnas_tune.integration.ray.training.trial import apply_resource_limits
    from divnas_tune.training.inputs import prepare_inputs

    device = apply_resource_limits(resources)
    for recipe in recipes:
        prepare_inputs(dataset, recipe, device)
