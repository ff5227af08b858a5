"""The built-in training as a Tune trainable."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ray import tune

from divnas_tune.integration.ray.training.metadata import METADATA_ATTRIBUTE, TrainableMetadata
from divnas_tune.training import Dataset, Recipe, attach_backbone, load_dataset
from divnas_tune.training.countdown import Countdown
from divnas_tune.training.recipes import (
    get_default_family,
    get_family_recipes,
    resolve_recipe,
    serialize_recipe,
)
from divnas_tune.training.trial_spec import TrialDurations, TrialSpec
from divnas_tune.utils.validation import check_seconds

type Trainable = Callable[[dict[str, Any]], None]


def trainable(
    data: Dataset | str | os.PathLike[str],
    *,
    backbone: str | os.PathLike[str] | None = None,
    resolutions: Sequence[int] | None = None,
    recipe: str | None = None,
    short: str | Recipe | None = None,
    full: str | Recipe | None = None,
    seconds: Sequence[float] | None = None,
    time_limit: float | None = None,
    latency: bool = False,
    seed: int = 0,
    **changes: Any,
) -> Trainable:
    """Return a trainable that trains `config["cell"]` on `data`, which is a data set, its name or its path.

    It reports `accuracy`, `balanced_accuracy` and `loss` after each step.

    `recipe` is "fast" or "paper", by default as for the command. `short` replaces its recipe for the lower rungs,
    and `full` that for the last rung, whose trials save their model as a checkpoint. `changes`, and then the
    config, replace fields of both; `lr` is an alias of `learning_rate`. `seconds` gives the durations of a short
    and of a full training, whatever their network. With those, `time_limit` is the seconds from this call to the end
    of the last trial: the searcher plans for it, and the last trainings fit their durations to it. With `latency`,
    trials report the full network's `latency_ms`. `seed` seeds each training, unless the config has a "seed".

    With `backbone`, a timm model's name or a local path, cells are trained on its frozen feature maps. The config may
    then choose the `cut`, and the `resolution` among `resolutions`. The feature maps are stored under the data root.
    """
    dataset = data if isinstance(data, Dataset) else load_dataset(data)
    durations = _parse_durations(seconds)
    countdown = _start_countdown(time_limit, durations)
    if backbone:
        default_resolutions = [changes["resolution"]] if changes.get("resolution") else None
        dataset = attach_backbone(dataset, backbone, resolutions or default_resolutions)
    elif resolutions:
        raise ValueError("resolutions needs a backbone; without one, the config may have any resolution")
    if dataset.backbone:  # Only a file is shared by all trials.
        dataset = replace(dataset, cache=replace(dataset.cache, max_memory=0))

    def build_trial_spec(has_gpu: bool) -> TrialSpec:
        family = recipe or get_default_family(dataset, has_gpu)
        default_recipes = get_family_recipes(family, dataset, changes.get("resolution"))
        return TrialSpec(
            dataset.shape,
            short_recipe=resolve_recipe(dataset, short or default_recipes.short, **changes),
            full_recipe=resolve_recipe(dataset, full or default_recipes.full, **changes),
            seed=seed,
            seconds=durations,
            countdown=countdown,
            should_measure_latency=latency,
        )

    cpu_spec = build_trial_spec(has_gpu=False)
    gpu_spec = build_trial_spec(has_gpu=True)
    # Journals store these names, and checksums that depend on the structure of the values.
    constants = {
        "images or labels": dataset.drop_test_split().fingerprint,
        "recipes": [
            serialize_recipe(recipe)
            for spec in (cpu_spec, gpu_spec)
            for recipe in (spec.short_recipe, spec.full_recipe)
        ],
        "seconds": [durations.short, durations.full] if durations else None,
    }
    if dataset.backbone:
        constants["backbone"] = dataset.backbone.checksum
    return build_trainable(dataset, TrainableMetadata(cpu_spec, gpu_spec, constants=constants))


def build_trainable(data: Dataset, metadata: TrainableMetadata) -> Trainable:
    """Return a trainable for `data` that carries `metadata`. Each trial selects its spec by its resources."""
    cpu_spec = metadata.cpu_spec
    gpu_spec = metadata.gpu_spec

    # Tune stores the parameters under the function's identity, so each call needs a new function. Its name is the
    # prefix of the trials' names.
    def divnas(config: dict[str, Any], dataset: Dataset) -> None:
        is_imported = "divnas_tune.integration.ray.training.trial" in sys.modules
        import_start_time = None if is_imported else time.monotonic()
        from divnas_tune.integration.ray.training.trial import run_trial  # Only the workers need torch.

        run_trial(config, dataset, cpu_spec, gpu_spec, import_start_time)

    wrapped_trainable = tune.with_parameters(divnas, dataset=data.drop_test_split())
    setattr(wrapped_trainable, METADATA_ATTRIBUTE, metadata)
    return wrapped_trainable


def _parse_durations(seconds: Sequence[float] | None) -> TrialDurations | None:
    if seconds is None:
        return None
    if not isinstance(seconds, Sequence) or len(seconds) != 2:
        raise ValueError(
            f"seconds must be those of a short and of a full training, such as (5, 200), got {seconds!r}"
        )
    return TrialDurations(*map(check_seconds, seconds))


def _start_countdown(time_limit: float | None, durations: TrialDurations | None) -> Countdown:
    if time_limit is None:
        return Countdown()
    if durations is None:
        raise ValueError(
            "time_limit needs timed trainings; pass seconds=(short, full) too, or use Tune's time_budget_s"
        )
    return Countdown(check_seconds(time_limit, "time_limit"), time.time())
