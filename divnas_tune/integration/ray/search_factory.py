"""Creates or resumes a `Search` from the arguments of the searcher and of the Tune run."""

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray.tune.utils import merge_dicts

from divnas_tune.core.options import check_steps
from divnas_tune.core.search import Search
from divnas_tune.core.storage.serialization import Record, StateError, wrap_load_errors
from divnas_tune.integration.ray.error_classification import is_infrastructure_failure
from divnas_tune.integration.ray.internals import ExperimentSpec, read_time_settings
from divnas_tune.integration.ray.objectives import Objectives
from divnas_tune.integration.ray.problem import TRAINABLE_PREFIX, Problem
from divnas_tune.integration.ray.scheduler import DiversePromotionScheduler
from divnas_tune.integration.ray.steps import StepCounter
from divnas_tune.integration.ray.training.metadata import get_trainable_metadata
from divnas_tune.integration.ray.trial_registry import TrialRegistry
from search_spaces import Space
from search_spaces.domains import is_instance_by_name
from search_spaces.template import ConfigTemplate

NO_RUNGS = (1,)
"""The `steps` of a search whose configs get no rung keys."""


class SavedSearch(NamedTuple):
    """The `records` of a search, and their `source`, which error messages name."""

    source: object
    records: list[Record]


@dataclass(frozen=True)
class SampleLimit:
    """Tune's `num_samples` as a limit on the jobs of a search.

    It counts the trials of one experiment. With `spans_runs`, which a user's `journal` implies, it counts those
    of all runs.
    """

    num_samples: int | None
    spans_runs: bool

    def compute_max_jobs(self, max_trials: int | None, experiment: ExperimentSpec | None) -> int | None:
        """Return the lower of this limit and `max_trials`, or None without either.

        The repeats of a config in `experiment` count as one job.
        """
        sample_count = self.num_samples or 0
        repeat_count = experiment.repeat_count if experiment else 1
        group_count = None
        if 0 < sample_count < sys.maxsize:
            group_count = max(1, sample_count // repeat_count)
        return min(filter(None, [max_trials, group_count]), default=None)

    def extend_search(self, search: Search, max_jobs: int | None, experiment: ExperimentSpec | None) -> None:
        """Limit the resumed `search` to `max_jobs`, plus the jobs that it finished before `experiment` began."""
        first_job = search.jobs[0]
        if experiment and not experiment.is_resuming and not self.spans_runs:
            search.add_note(first_job, inherited=search.trial_count - len(search.running))
        if self.num_samples == 1 and (experiment is None or experiment.is_resuming):
            return  # Tune passes 1 to a resume that gives no `num_samples`.
        if max_jobs:
            search.extend(max_jobs + search.notes.get(first_job.id, {}).get("inherited", 0))
        elif experiment:
            search.extend(None)


def create_trial_registry(
    template: ConfigTemplate,
    objectives: Objectives,
    searcher_options: Mapping[str, Any],
    sample_limit: SampleLimit,
    saved_search: SavedSearch | None,
    experiment: ExperimentSpec | None,
) -> TrialRegistry:
    """Return a registry for `saved_search`, or for a new search over `template`. No file is written.

    `objectives` and `searcher_options` are the searcher's arguments, and `sample_limit` bounds the number of
    jobs. `experiment` is None outside a Tune run.
    """
    options = _build_search_options(searcher_options, template, experiment)
    max_jobs = sample_limit.compute_max_jobs(options.pop("max_trials", None), experiment)
    has_rungs = "steps" in options
    constants = template.list_constants()
    estimator = None
    if experiment and (metadata := get_trainable_metadata(experiment.trainable)):
        if options.get("max_steps"):
            raise ValueError(
                "trainable(...) fits its schedule and its network to each rung, so it needs fixed rungs; "
                "use DiversePromotionScheduler(steps=...) instead of max_t"
            )
        # This import loads the training package and its dependencies, which no other trainable needs.
        from divnas_tune.integration.ray.training.cost_estimation import TrialEstimator

        estimator = TrialEstimator(metadata, experiment, template, options.get("steps"))
        template.space = estimator.build_space()
        saved_options = saved_search.records[0]["options"] if saved_search else None
        options |= estimator.build_search_options(options, saved_options)
        constants |= {TRAINABLE_PREFIX + name: value for name, value in metadata.constants.items()}
    problem = Problem(constants, is_complete=experiment is not None)
    keeps_saved_rungs = saved_search and not experiment
    if not keeps_saved_rungs and not options.setdefault("max_steps", None):
        options.setdefault("steps", NO_RUNGS)
    if saved_search:
        with wrap_load_errors(saved_search.source):
            search = _resume_search(saved_search.records, template, options, objectives)
            problem.check_matches(search)
        sample_limit.extend_search(search, max_jobs, experiment)
        if experiment:
            _requeue_failed_jobs(search, experiment.should_rerun_errors)
    else:
        search = Search(template.space, max_trials=max_jobs, **options)
    has_rungs = has_rungs or (search.options.steps != NO_RUNGS and not search.options.max_steps)
    step_counter = _create_step_counter(experiment, has_rungs)
    registry = TrialRegistry(search, template, objectives, has_rungs, problem, step_counter)
    registry.should_forward_reports = not (experiment and experiment.repeater)
    if estimator:
        estimator.check_gpu_memory(search)
        registry.estimate_cost = estimator.build_cost_function(search)
    return registry


def build_config_template(
    config: Mapping[str, Any], space: Space | Mapping[str, Any] | None
) -> ConfigTemplate:
    """Return the template that combines Tune's `config` with the searcher's `space`."""
    if not isinstance(space, Mapping):
        return ConfigTemplate(config, space)
    nested_space = _nest_distributions(space)
    template = ConfigTemplate(merge_dicts(dict(config), nested_space), None)
    if nested_space and not template.has_domains:
        raise ValueError(
            f"space holds no Tune domain or Optuna distribution, so nothing to search: {space!r}"
        )
    # Tune merges in only the constants of `config`, so each suggestion has to include those of `space`.
    template.searched_paths = [*template.searched_paths, *((key,) for key in nested_space)]
    return template


def _create_step_counter(experiment: ExperimentSpec | None, has_rungs: bool) -> StepCounter:
    """Return the counter for the scheduler of `experiment`. Fixed rungs ignore another scheduler's unit."""
    scheduler = experiment.scheduler if experiment else None
    if isinstance(scheduler, DiversePromotionScheduler):
        return StepCounter(scheduler.time_attr, scheduler.max_t)
    return StepCounter() if has_rungs else read_time_settings(scheduler)


def _nest_distributions(space: Mapping[str, Any]) -> dict[str, Any]:
    """Return `space` with the "a/b" key of each Optuna distribution as nested keys, as in `OptunaSearch`."""
    nested_space: dict[str, Any] = {}
    for key, node in space.items():
        path = key.split("/") if is_instance_by_name(node, "BaseDistribution") else [key]
        for name in reversed(path):
            node = {name: node}
        nested_space = merge_dicts(nested_space, node)
    return nested_space


def _build_search_options(
    searcher_options: Mapping[str, Any], template: ConfigTemplate, experiment: ExperimentSpec | None
) -> dict[str, Any]:
    """Return the keywords of `Search`, without `steps` if neither the searcher nor the scheduler has rungs."""
    options = dict(searcher_options)
    if "steps" in options:
        options["steps"] = check_steps(options["steps"])
    scheduler = experiment.scheduler if experiment else None
    if isinstance(scheduler, DiversePromotionScheduler):
        for name, value in scheduler.build_search_options().items():
            if options.setdefault(name, value) != value:
                raise ValueError(
                    f"the searcher has {name}={options[name]} but the scheduler {value}; give only one"
                )
    if options.get("max_steps"):
        if "steps" in options:
            raise ValueError("give either the scheduler's max_t or steps=, which fixes the rungs")
        if experiment and not isinstance(scheduler, DiversePromotionScheduler):
            raise ValueError(
                "max_steps needs a scheduler that pauses trials; "
                f"use DiversePromotionScheduler(max_t={options['max_steps']}) instead"
            )
        options.setdefault("continuation", True)
    if experiment and experiment.repeater and (options.get("max_steps") or options.get("continuation")):
        raise ValueError(
            "the repeats of a Repeater cannot be paused or continued together; "
            "use DiversePromotionScheduler(steps=...) without continuation"
        )
    if "steps" in options:
        for key in ("steps", "full"):
            if key in template.top_level_keys:
                raise ValueError(f"config[{key!r}] is set by the rungs; give your own key another name")
    if template.has_hyperparameters:  # The user's functions then take the whole config.
        if "constraint" in options:
            options["constraint"] = _wrap_config_function(options["constraint"], template)
        if options.get("known"):
            options["known"] = tuple(
                _wrap_config_function(function, template) for function in options["known"]
            )
    return options


def _wrap_config_function(
    function: Callable[[dict[str, Any]], Any] | None, template: ConfigTemplate
) -> Callable[[Any], Any] | None:
    """Return `function`, which takes a config, as a function that takes a point of the search's space."""
    if not function:
        return function
    return lambda point: function(template.build_partial_config(point, {}))


def _resume_search(
    records: list[Record], template: ConfigTemplate, options: dict[str, Any], objectives: Objectives
) -> Search:
    """Return the search in `records` with the mutable `options` applied. Raises `StateError` if others differ."""
    changes = dict(options)
    predictor = changes.get("predictor")
    search = Search.from_records(
        records,
        template.space,
        None if isinstance(predictor, str) else predictor,
        changes.get("constraint"),
        changes.get("known"),
        changes.get("network_costs"),
    )
    saved_metric = next((notes["metric"] for notes in search.notes.values() if "metric" in notes), None)
    if objectives.names and saved_metric not in (None, objectives.label):
        raise StateError(f"it searched with metric={saved_metric!r}, not {objectives.label!r}")
    saved_steps = search.options.steps
    requested_steps = changes.pop("steps", saved_steps)
    if (
        requested_steps[-len(saved_steps) :] != saved_steps
    ):  # A search with few trials drops the lowest rungs.
        raise StateError(f"its rungs are {saved_steps}, not {requested_steps}")
    if "network" in changes:
        changes["network"] = json.loads(json.dumps(changes["network"]))  # To compare it with the stored form.
    try:
        search.change(**changes)
    except ValueError as error:
        raise StateError(str(error)) from None
    return search


def _requeue_failed_jobs(search: Search, should_rerun_all: bool) -> None:
    """Make the infrastructure failures of `search`, or all its failures if `should_rerun_all`, pending again."""
    for result in search.results:
        if not result.ok and not result.job.given and (should_rerun_all or is_infrastructure_failure(result)):
            search.requeue(result.job)
