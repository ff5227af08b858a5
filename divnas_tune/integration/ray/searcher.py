"""`Search` as a Ray Tune searcher."""

import os
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Unpack

import numpy as np
import ray.util.client
from ray.tune.search import Searcher

from divnas_tune.core.options import Options, SearcherKeywords
from divnas_tune.core.search import Search
from divnas_tune.core.storage import serialization
from divnas_tune.integration.ray.callbacks import PostRestoreCallback, TrialMonitorCallback
from divnas_tune.integration.ray.internals import ExperimentSpec, RayCompatibilityError, TuneControllerProxy
from divnas_tune.integration.ray.journal import Journal
from divnas_tune.integration.ray.objectives import (
    DEFAULT_METRIC,
    MetricAndMode,
    Objectives,
    OneOrMoreStrings,
    merge_metric_and_mode,
    normalize_metric_and_mode,
    to_list,
)
from divnas_tune.integration.ray.plan import describe_plan
from divnas_tune.integration.ray.result_parsing import TrialOutcome, list_finished_trials
from divnas_tune.integration.ray.scheduler import DiversePromotionScheduler
from divnas_tune.integration.ray.search_factory import (
    SampleLimit,
    SavedSearch,
    build_config_template,
    create_trial_registry,
)
from divnas_tune.integration.ray.time_budget import TimeBudget
from divnas_tune.integration.ray.training.metadata import get_trainable_metadata
from divnas_tune.integration.ray.trial_director import TrialDirector
from divnas_tune.integration.ray.trial_registry import TrialRegistry, TrialResult
from divnas_tune.utils.files import JOURNAL_NAME
from search_spaces import Space

_PICKLE_KEYS = {
    "_metric": "_metric",
    "_mode": "_mode",
    "_space": "_space",
    "_options": "_options",
    "_journal": "_journal_location",
    "_requested": "_points_to_evaluate",
    "_incumbent": "_incumbent",
    "_evaluated": "_evaluated_points",
    "_config": "_config",
    "_max_concurrent": "_max_concurrent",
    "_saved": "_saved_search",
    "_num_samples": "_num_samples",
    "_seconds": "_time_budget_seconds",
}
"""Each key of a pickled searcher, such as the one in `tuner.pkl`, and the attribute that it restores."""
_PICKLE_DEFAULTS = {"_num_samples": None, "_seconds": None, "_incumbent": None}
"""The values of the keys that a pickle of an earlier release may lack."""
_OBSOLETE_PICKLE_KEYS = ("_ledger", "_watcher", "_began_at", "_run", "_fault")
"""Earlier releases stored these keys, which describe a run that has ended."""
_TRANSIENT_ATTRIBUTES = ("_registry", "_monitor", "_start_time")
"""These belong to the current Tune run, and are not pickled."""


class _EvaluatedPoint(NamedTuple):
    """An external result that is still to be added to the search."""

    config: Mapping[str, Any]
    value: float | Sequence[float | None] | None
    is_strict: bool
    """Whether a config that the search rejects is an error. Otherwise it is skipped."""
    last_values: Mapping[str, Any] | None = None
    """What its trial reported last, which shows how far it trained."""


class DiverseMBestSearcher(Searcher):
    """A Tune searcher that suggests cells, hyperparameters or both.

    With `DiversePromotionScheduler` it also promotes them to higher rungs.

    `space` is a `Space` of cells, or a dict of Tune domains or Optuna distributions. Without it the domains in
    Tune's `config` are searched, or `PNASSpace()` if there are none. `metric` and `mode` may be lists, for several
    objectives. `points_to_evaluate` are cells or partial configs to suggest first. `incumbent` is one that precedes
    them, and gets a full training whatever its short result. `journal` is a path or a URI that records the search,
    and is resumed if it exists. The other keywords, `options`, are those of `Search`.
    """

    def __init__(
        self,
        space: Space | Mapping[str, Any] | None = None,
        *,
        metric: OneOrMoreStrings = None,
        mode: OneOrMoreStrings = None,
        points_to_evaluate: Sequence[Any] = (),
        incumbent: Any = None,
        journal: str | os.PathLike[str] | None = None,
        **options: Unpack[SearcherKeywords],
    ) -> None:
        metric, mode = normalize_metric_and_mode(metric, mode)
        Options.from_keywords({**options, "mode": mode or "max"})  # Invalid options fail before Tune starts.
        if not isinstance(space, Space | Mapping | None):
            raise TypeError(f"space must be a search_spaces.Space or a dict of Tune domains, got {space!r}")
        if journal and "://" not in str(journal):
            journal = Journal.from_location(journal).path
        super().__init__()
        self._metric: Any = metric
        self._mode: Any = mode
        self._space = space
        self._options = options
        self._journal_location = journal
        self._points_to_evaluate = list(points_to_evaluate or ())
        self._incumbent = incumbent
        self._evaluated_points: list[_EvaluatedPoint] = []
        self._config: Mapping[str, Any] = {}
        self._max_concurrent = sys.maxsize
        self._saved_search: SavedSearch | None = None
        self._num_samples: int | None = None
        self._time_budget_seconds: float | None = None
        self._registry: TrialRegistry | None = None
        self._monitor: TrialMonitorCallback | None = None
        self._start_time: float | None = None
        """None until the search starts. Before that, a registry only serves to read a saved search."""

    @property
    def search(self) -> Search | None:
        """The underlying `Search`, or None until it has started or been restored."""
        registry = self._get_readable_registry()
        return registry.search if registry else None

    @property
    def front(self) -> list[TrialResult]:
        """The Pareto front of the highest rung that has a result, best first by the first objective."""
        registry = self._get_readable_registry()
        if registry is None:
            return []
        return list(map(registry.build_trial_result, registry.search.front))

    @property
    def best(self) -> TrialResult | None:
        """The best trial of the highest rung that has a result."""
        return next(iter(self.front), None)

    @property
    def results(self) -> list[TrialResult]:
        """The last result of each finished or paused trial, including failures, in order of completion."""
        registry = self._get_readable_registry()
        return registry.list_trial_results() if registry else []

    @property
    def metric(self) -> Any:
        """The first reported objective, which Tune requires in each report.

        A trial that lacks another objective fails without stopping the run.
        """
        return next(iter(self._get_objectives().reported_names), None)

    @property
    def mode(self) -> Any:
        """The optimization direction of `metric`."""
        modes = to_list(self._mode)
        mode_by_metric = dict(zip(to_list(self._metric), modes, strict=False))
        return mode_by_metric.get(self.metric, next(iter(modes), None))

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict, **spec: Any) -> bool:
        """Take Tune's `metric`, `mode` and `config`, and `num_samples` and `time_budget_s` from `spec`."""
        self._merge_metric_and_mode(metric, mode)
        time_budget = spec.get("time_budget_s") or None
        if isinstance(time_budget, timedelta):
            time_budget = time_budget.total_seconds()
        self._time_budget_seconds = time_budget
        self._config = config or self._config
        self._num_samples = spec.get("num_samples")
        return True

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        """Limit the running and pending trials to `max_concurrent`, in place of Tune's `ConcurrencyLimiter`.

        That limiter counts paused trials and those that ended without notification, and then hangs.
        """
        self._max_concurrent = max_concurrent
        return True

    def suggest(self, trial_id: str) -> Any:
        """Return the config for `trial_id`, None if no trial can start yet, or `FINISHED`."""
        registry = self._ensure_started()
        suggestion_time = time.monotonic()
        monitor = self._monitor
        busy_count = monitor.count_busy_jobs() if monitor else len(registry.active_jobs)
        if busy_count >= self._max_concurrent or registry.promoted_trial_ids:
            return None
        time_budget = self._get_time_budget(registry)
        is_saturated = monitor and time_budget and busy_count >= self._count_workers(time_budget)
        if time_budget and is_saturated and not time_budget.allows_queued_trial:
            return None
        self._plan_time()
        config = registry.assign_job(trial_id)
        if config is None and not registry.unfinished_count:
            if not (monitor and monitor.controller.experiment.repeater):
                return Searcher.FINISHED
            # The `Repeater` of an older Ray treats FINISHED as a config.
            monitor.controller.stop_requesting_trials()
        elif config is not None and monitor:
            monitor.timer.record_suggestion(trial_id, suggestion_time)
        return config

    def get_trial_director(self) -> TrialDirector | None:
        """Return the object that decides for `DiversePromotionScheduler`, or None if the run cannot be read."""
        self._ensure_started()
        return self._monitor.director if self._monitor else None

    def on_trial_result(self, trial_id: str, result: dict) -> None:
        """Record an intermediate `result` of `trial_id`. Inside a Tune run, a callback does that instead."""
        if self._registry and not self._monitor and trial_id in self._registry.active_jobs:
            self._registry.record_report(trial_id, result)

    def on_pause(self, trial_id: str) -> None:
        """Do nothing. `HyperBandForBOHB` calls this, but the status of `trial_id` already shows its pause."""

    def on_unpause(self, trial_id: str) -> None:
        """Do nothing. `HyperBandForBOHB` calls this when `trial_id` continues."""

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        """Record the final `result` of `trial_id`, or its failure if `error`. An unknown id is ignored."""
        if not (self._registry or self._saved_search or self._journal_location):
            return
        registry = self._ensure_started()
        if self._monitor:
            self._monitor.record_completion(trial_id, error)
        elif trial_id in registry.active_jobs:
            registry.record_report(trial_id, {} if error else result or {})
            last_values = registry.last_results.pop(trial_id)
            outcome = TrialOutcome(error="the trial failed") if error else registry.parse_outcome(last_values)
            registry.complete_trial(trial_id, [outcome])

    def add_evaluated_point(
        self,
        parameters: dict,
        value: float | Sequence[float],
        error: bool = False,
        pruned: bool = False,
        intermediate_values: list[float] | None = None,
    ) -> None:
        """Add the external result `value` for the config `parameters`, or a failure if `error`.

        `parameters["steps"]` selects its rung, by default the first. With `max_t`, it is a full training.
        A `pruned` result and `intermediate_values` are ignored.
        """
        if not pruned:
            point = _EvaluatedPoint(parameters, None if error else value, is_strict=True)
            self._evaluated_points.append(point)
        self._flush_evaluated_points()

    def add_evaluated_trials(self, trials_or_analysis: Any, metric: OneOrMoreStrings = None) -> None:
        """Add the results in `trials_or_analysis`: an earlier run's trials, its analysis or its `ResultGrid`.

        `metric` names the objectives in that run, by default as in this search. Trials that did not finish, or lie
        outside this search's space, limits or rungs, are skipped.
        """
        search_objectives = self._get_objectives()
        source_objectives = search_objectives
        if not set(to_list(metric)) <= set(search_objectives.names):
            source_objectives = Objectives(to_list(metric), search_objectives.known)
        expected_count = len(search_objectives.names or source_objectives.names)
        if not source_objectives.names or len(source_objectives.names) != expected_count:
            raise ValueError(f"metric must name each of the search's objectives, got {metric!r}")
        points = [
            _EvaluatedPoint(
                trial.config, source_objectives.select_values(trial.last_values), False, trial.last_values
            )
            for trial in list_finished_trials(trials_or_analysis, source_objectives.reported_names)
        ]
        if not points:
            warnings.warn(
                f"no finished trial reported {source_objectives.label!r}, so no result was added",
                stacklevel=2,
            )
        self._evaluated_points += points
        self._flush_evaluated_points()

    def save(self, checkpoint_path: str) -> None:
        """Write the search to `checkpoint_path`, in the journal's format."""
        if (self._metric and self._mode and not self.search) or self._find_calling_controller():
            self._ensure_started()
        if (search := self.search) is not None:
            search.save(checkpoint_path)

    def restore(self, checkpoint_path: str) -> None:
        """Resume the search that `save` wrote to `checkpoint_path`. An existing journal takes precedence."""
        if controller := self._find_calling_controller():
            controller.add_callback(
                PostRestoreCallback(lambda: self._start(TuneControllerProxy.find_on_stack(), checkpoint_path))
            )
            # The trials that Tune restores next already hold values for the searched keys.
            template = build_config_template(controller.experiment.config, self._space)
            controller.disable_config_resolution(template.searched_paths)
        else:
            self._saved_search = SavedSearch(checkpoint_path, serialization.read_records(checkpoint_path))
            self._registry = None
            self._start_time = None

    def __getstate__(self) -> dict[str, Any]:
        """Return the values of `_PICKLE_KEYS`, with records as plain tuples, and any attributes of a subclass."""
        if ray.util.client.ray.is_connected():
            raise RuntimeError(
                "under Ray Client (ray://) Tune runs a copy of the searcher, and this instance would never get a "
                "result; run the program on the cluster with `ray job submit`, or create the searcher inside a "
                "remote function"
            )
        attributes = {name: value for name, value in vars(self).items() if name not in _TRANSIENT_ATTRIBUTES}
        state = {key: attributes.pop(name) for key, name in _PICKLE_KEYS.items()}
        saved_search = self._snapshot_search()
        state["_saved"] = tuple(saved_search) if saved_search else None
        state["_evaluated"] = list(map(tuple, self._evaluated_points))
        return attributes | state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the `state` that `__getstate__` returned, in this release or an earlier one."""
        state = _PICKLE_DEFAULTS | state
        for key, value in state.items():
            if key not in _OBSOLETE_PICKLE_KEYS:
                vars(self)[_PICKLE_KEYS.get(key, key)] = value
        self._saved_search = SavedSearch(*state["_saved"]) if state["_saved"] else None
        self._evaluated_points = [_EvaluatedPoint(*fields) for fields in state["_evaluated"]]
        vars(self).update(dict.fromkeys(_TRANSIENT_ATTRIBUTES))

    def _get_time_budget(self, registry: TrialRegistry) -> TimeBudget | None:
        """Return the earlier of Tune's time budget and the built-in trainable's, or None without a deadline."""
        budgets: list[TimeBudget | None] = []
        if self._time_budget_seconds is not None and self._start_time is not None:
            deadline = self._start_time + self._time_budget_seconds
            budgets.append(TimeBudget(self._time_budget_seconds, deadline - time.monotonic()))
        if self._monitor and (
            metadata := get_trainable_metadata(self._monitor.controller.experiment.trainable)
        ):
            budgets.append(metadata.get_time_budget(registry.search.options.steps, registry.has_rungs))
        return min(filter(None, budgets), key=lambda budget: budget.remaining_seconds, default=None)

    def _count_workers(self, time_budget: TimeBudget) -> int:
        return max(self._monitor.worker_count if self._monitor else 1, time_budget.min_worker_count)

    def _plan_time(self) -> None:
        """Give the search the time that remains, if the run has a deadline."""
        if self._registry and (time_budget := self._get_time_budget(self._registry)):
            self._registry.search.plan_time(
                time_budget.remaining_seconds,
                self._count_workers(time_budget),
                durations=time_budget.durations,
            )

    def _get_objectives(self) -> Objectives:
        return Objectives(to_list(self._metric), self._options.get("known"))

    def _get_readable_registry(self) -> TrialRegistry | None:
        """Return the registry, if any. For a restored search that has not started, create it without any write."""
        if self._registry is None and self._saved_search:
            self._registry = self._create_registry(self._saved_search, None)
        return self._registry

    def _snapshot_search(self) -> SavedSearch | None:
        if self._registry is None:
            return self._saved_search
        return SavedSearch("the searcher's earlier run", self._registry.search.to_records())

    def _merge_metric_and_mode(self, tune_metric: str | None, tune_mode: str | None) -> None:
        self._metric, self._mode = merge_metric_and_mode(
            MetricAndMode(self._metric, self._mode), tune_metric, tune_mode
        )

    def _find_calling_controller(self) -> TuneControllerProxy | None:
        """Return the controller of the Tune run that is calling, or None if there is none that can be read."""
        try:
            return TuneControllerProxy.find_on_stack(self._monitor.controller if self._monitor else None)
        except RayCompatibilityError as error:
            if not (self._metric and self._mode and self._journal_location):
                raise RayCompatibilityError(
                    f"{error}. Upgrade divnas-tune, or give the searcher what it cannot read from Tune: "
                    "DiverseMBestSearcher(metric=..., mode=..., journal=..., max_trials=...), and steps= for rungs"
                ) from error
            warnings.warn(f"{error}, so trials are not retried after an infrastructure failure", stacklevel=1)
            return None

    def _ensure_started(self) -> TrialRegistry:
        """Return the registry, which is created again at the first call from each Tune run."""
        controller = self._find_calling_controller()
        if self._monitor and self._monitor.controller is not controller:
            self._monitor = None
        if self._registry is None or self._start_time is None or (controller and not self._monitor):
            return self._start(controller)
        return self._registry

    def _start(
        self, controller: TuneControllerProxy | None, checkpoint_path: str | None = None
    ) -> TrialRegistry:
        """Start or resume the search, and attach it to the run of `controller`, if any."""
        experiment = controller.experiment if controller else None
        if experiment:
            self._read_experiment_settings(experiment)
        if not self._metric or not self._mode:
            raise ValueError(
                "the searcher does not know what to optimize; "
                'give it the metric and the mode, as in DiverseMBestSearcher(metric="accuracy", mode="max")'
            )
        journal = self._locate_journal(experiment)
        registry = self._load_registry(journal, experiment, checkpoint_path)
        if registry.search.options.max_steps and not experiment:
            raise ValueError(
                "a search with max_steps pauses its trials, so it runs only inside Tune, with "
                "DiversePromotionScheduler(max_t=...); without Ray, use Search(space, max_steps=...)"
            )
        rng = np.random.default_rng(registry.search.options.seed)
        self._add_evaluated_points(registry)
        if self._incumbent is not None:
            registry.request_config(self._incumbent, rng, promote=True)
        for point in self._points_to_evaluate:
            registry.request_config(point, rng)
        if journal:
            registry.attach_journal(journal)
        self._registry = registry
        self._saved_search = None
        self._start_time = time.monotonic()
        if controller and experiment:
            self._monitor = TrialMonitorCallback(controller, registry, self._plan_time)
            # The user's own journal may also hold the trials of other experiments.
            is_own_journal = experiment.is_resuming and not self._journal_location and not experiment.repeater
            self._monitor.attach_to_experiment(should_add_missing_trials=is_own_journal)
            if experiment.is_verbose:
                time_budget = self._get_time_budget(registry)
                print(describe_plan(registry.search, time_budget.remaining_seconds if time_budget else None))
        return registry

    def _read_experiment_settings(self, experiment: ExperimentSpec) -> None:
        self._merge_metric_and_mode(experiment.metric, experiment.mode)
        if isinstance(scheduler := experiment.scheduler, DiversePromotionScheduler):
            self._metric, self._mode = merge_metric_and_mode(
                MetricAndMode(self._metric, self._mode),
                scheduler.metric,
                scheduler.mode,
                ("the searcher", "the scheduler"),
            )
        if self._mode and not self._metric:
            self._metric = DEFAULT_METRIC
        self._config = experiment.config
        self._num_samples = experiment.num_samples
        self._time_budget_seconds = experiment.remaining_seconds

    def _locate_journal(self, experiment: ExperimentSpec | None) -> Journal | None:
        if self._journal_location:
            return Journal.from_location(self._journal_location)
        if experiment:
            return Journal(experiment.filesystem, f"{experiment.directory}/{JOURNAL_NAME}")
        return None

    def _load_registry(
        self, journal: Journal | None, experiment: ExperimentSpec | None, checkpoint_path: str | None
    ) -> TrialRegistry:
        """Resume from `journal`, or else from `checkpoint_path`, or else from the search in memory, if any."""
        should_resume_journal = self._journal_location or (experiment and experiment.is_resuming)
        if journal and should_resume_journal and journal.exists():
            registry = self._create_registry(SavedSearch(journal.path, journal.read_records()), experiment)
            if experiment is None:  # Outside Tune, nothing shows whether these trials still run.
                for trial_id in list(registry.active_jobs):
                    registry.release_job(trial_id)
            return registry
        saved_search: SavedSearch | None
        if checkpoint_path:
            saved_search = SavedSearch(checkpoint_path, serialization.read_records(checkpoint_path))
        else:
            saved_search = self._snapshot_search()
        registry = self._create_registry(saved_search, experiment)
        if journal and journal.exists():
            journal.move_to_backup()
        return registry

    def _create_registry(
        self, saved_search: SavedSearch | None, experiment: ExperimentSpec | None
    ) -> TrialRegistry:
        options = {**self._options, "mode": self._mode} if self._mode else self._options
        template = build_config_template(self._config, self._space)
        sample_limit = SampleLimit(self._num_samples, spans_runs=bool(self._journal_location))
        if saved_search and not serialization.count_job_events(saved_search.records):
            saved_search = None
        if self._num_samples == 1 and not (saved_search or self._points_to_evaluate):
            warnings.warn(
                "num_samples=1 runs one trial, which is probably a mistake; raise it, or use -1", stacklevel=2
            )
        return create_trial_registry(
            template, self._get_objectives(), options, sample_limit, saved_search, experiment
        )

    def _flush_evaluated_points(self) -> None:
        if self._registry:
            self._add_evaluated_points(self._registry)
            self._registry.flush_journal()

    def _add_evaluated_points(self, registry: TrialRegistry) -> None:
        while self._evaluated_points:
            point = self._evaluated_points.pop(0)
            try:
                registry.add_external_result(point.config, point.value, point.last_values)
            except ValueError:
                if point.is_strict:
                    raise
