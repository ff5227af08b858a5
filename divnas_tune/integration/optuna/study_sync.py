"""Synchronization of a `Search` with the trials of an Optuna study.

The study is the only persistent state. Everything here is a cache, which is checked against the study before use
and discarded where the two differ.
"""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from divnas_tune.core.jobs import Job
from divnas_tune.core.search import Search
from divnas_tune.integration.optuna.search_space import InferredSearchSpace
from search_spaces import Cell, Point, Space


class ObservationState(IntEnum):
    """What a trial says about its point. Among trials at the same point, the highest state takes precedence."""

    FAILED = 0
    PENDING = 1
    """The trial is running, or its pruned result is inconclusive. The search treats it as a running job."""
    PRUNED = 2
    COMPLETE = 3


class Observation(NamedTuple):
    """A trial in the terms of the search. `point` is None if the trial is outside the space."""

    point: Any
    state: ObservationState
    values: tuple[float, ...] | None = None
    constraints: Mapping[str, float] | None = None


class StudySynchronizer:
    """Maintains a `Search` that has the results of a study's trials. `cell_space` is the space of their cells."""

    def __init__(self, cell_space: Space | None) -> None:
        self._cell_space = cell_space
        self._primary_sign = 1
        self._trials: list[FrozenTrial] = []
        self._finished_trials: dict[int, FrozenTrial] = {}
        """The finished trials, by trial number."""
        self.inferred_space = InferredSearchSpace()
        """The parameters of the study, as of the last `read_trials`."""
        self._searched_space = self.inferred_space
        """The parameters that `_space` was built from. A wrapping sampler may have removed some."""
        self._space = cell_space
        self._observation_cache: dict[int, Observation] = {}
        """The observations of the finished trials, by trial number."""
        self._reference_trials: list[FrozenTrial] = []
        """The complete trials whose learning curves estimate the final values of the pruned trials."""
        self._search: Search | None = None
        self._search_options: Mapping[str, Any] = {}
        self._reported_observations: dict[str, Observation] = {}
        """The observations that `_search` has received, by point string."""
        self._pending_jobs: dict[str, Job] = {}
        """The running jobs of `_search`, by point string."""

    def read_trials(self, study: optuna.Study) -> list[FrozenTrial]:
        """Return the current trials of `study`, and update `inferred_space` to match them."""
        # Hyperband passes the sampler a subclass whose `get_trials` hides the other brackets.
        trials = optuna.Study.get_trials(study, deepcopy=False)
        self._trials = trials
        self._primary_sign = 1 if study.directions[0] == StudyDirection.MAXIMIZE else -1
        finished_trials = {trial.number: trial for trial in trials if trial.state.is_finished()}
        is_same_study = self._finished_trials.items() <= finished_trials.items()
        if not is_same_study:
            self.inferred_space = InferredSearchSpace()
            self._finished_trials = {}
            self._observation_cache = {}
        unchecked_trials = (trial for trial in trials if trial.number not in self._finished_trials)
        if not all(map(self.inferred_space.is_consistent_with, unchecked_trials)):
            self.inferred_space = InferredSearchSpace.from_trials(trials)
        self._finished_trials = finished_trials
        return trials

    def suggest_point(
        self, trial: FrozenTrial, inferred_space: InferredSearchSpace, options: Mapping[str, Any], seed: int
    ) -> Cell | Point | None:
        """Return a point of `inferred_space` for `trial`, given the other trials as of the last `read_trials`.

        `options` are the keywords of `Search`, and `seed` applies if a new search has to be built. Return None if
        there are no cells and no parameters to choose yet.
        """
        if inferred_space != self._searched_space:
            self._searched_space = inferred_space
            self._space = inferred_space.build_space(self._cell_space)
            self._observation_cache = {}
            self._search = None
        if self._space is None:
            return None
        observations = self._collect_observations(excluded_trial=trial)
        if (
            self._search is None
            or options != self._search_options
            or self._is_search_stale(self._search, observations)
        ):
            self._search = Search(self._space, **{**options, "seed": seed})
            self._search_options = options
            self._reported_observations = {}
            self._pending_jobs = {}
        self._report_observations(self._search, observations)
        if job := self._search.ask():
            self._pending_jobs[str(job.cell)] = job
            return job.cell
        if options.get("beam"):  # A beam waits for a level's results, but a sampler cannot wait.
            return self.suggest_point(
                trial, inferred_space, {**options, "beam": None, "progressive": False}, seed
            )
        # The space is exhausted, but the study continues. A new search repeats a point that meets the constraints.
        job = Search(self._space, **{**options, "progressive": False, "seed": seed}).ask()
        return None if job is None else job.cell

    def convert_to_parameters(self, point: Point) -> dict[str, Any]:
        """Return the values that a trial at `point` gets, for the parameters whose range is fixed."""
        parameters = {}
        for name, distribution in self._searched_space.distributions.items():
            if distribution is None:
                continue
            # A single-valued parameter has no dimension. Its internal value is `low`, or the index 0.
            value = getattr(distribution, "low", 0) if distribution.single() else point.values.get(name)
            if value is not None:
                parameters[name] = distribution.to_external_repr(value)
        return parameters

    def is_duplicate(self, point: Cell | Point, trial: FrozenTrial) -> bool:
        """Return whether a trial other than `trial` has `point`, of those unfinished at the last `suggest_point`."""
        return any(
            self._get_point(other_trial) == point
            for other_trial in self._trials
            if other_trial.number not in self._observation_cache and other_trial.number != trial.number
        )

    def _collect_observations(self, excluded_trial: FrozenTrial) -> dict[str, Observation]:
        """Return one observation for each point of the started trials other than `excluded_trial`, by point string."""
        self._update_reference_trials()
        observations: dict[str, Observation] = {}
        for trial in self._trials:
            if trial.number == excluded_trial.number or trial.state == TrialState.WAITING:
                continue
            observation = self._observation_cache.get(trial.number) or self._build_observation(trial)
            if trial.number in self._finished_trials:
                self._observation_cache[trial.number] = observation
            if observation.point is None:
                continue
            point_string = str(observation.point)
            if point_string not in observations or observation.state > observations[point_string].state:
                observations[point_string] = observation
        return observations

    def _update_reference_trials(self) -> None:
        trials_with_curves = [
            trial
            for trial in self._trials
            if trial.intermediate_values and trial.state == TrialState.COMPLETE
        ]
        # The count is rounded down to a power of two, since each change invalidates the cached observations.
        reference_count = 2 ** len(trials_with_curves).bit_length() // 2
        reference_trials = trials_with_curves[:reference_count]
        if reference_trials != self._reference_trials:
            self._reference_trials = reference_trials
            self._observation_cache = {}

    def _report_observations(self, search: Search, observations: Mapping[str, Observation]) -> None:
        """Pass `search` those of `observations` that it has not received."""
        for point_string, observation in observations.items():
            if point_string in self._reported_observations:
                continue
            job = self._pending_jobs.pop(point_string, None)
            if job is None and observation.state == ObservationState.FAILED:
                # An external result does not count toward `SearchFailed`.
                search.add_result(observation.point, None)
            elif job := job or search.claim_job(observation.point):
                if observation.state == ObservationState.PENDING:
                    self._pending_jobs[point_string] = job
                    continue
                search.tell(job, observation.values, constraints=observation.constraints)
            self._reported_observations[point_string] = observation

    def _is_search_stale(self, search: Search, observations: Mapping[str, Observation]) -> bool:
        """Return whether `search` has to be rebuilt to reflect `observations`.

        A search cannot retract a job or a result. It also raises `SearchFailed` if its first jobs all fail, which
        must not end a study.
        """
        if not self._reported_observations.items() <= observations.items():
            return True
        if not self._pending_jobs.keys() <= observations.keys():
            return True
        has_failed_job = any(
            observations[point_string].state == ObservationState.FAILED for point_string in self._pending_jobs
        )
        return has_failed_job and not search.front

    def _build_observation(self, trial: FrozenTrial) -> Observation:
        point = self._get_point(trial)
        if trial.state == TrialState.RUNNING:
            return Observation(point, ObservationState.PENDING)
        if trial.state == TrialState.FAIL:
            return Observation(point, ObservationState.FAILED)
        is_complete = trial.state == TrialState.COMPLETE
        values = trial.values if is_complete else [estimate_final_value(trial, self._reference_trials)]
        if not all(map(math.isfinite, values)):
            return Observation(point, ObservationState.FAILED)
        if is_complete:
            return Observation(point, ObservationState.COMPLETE, tuple(values), trial.constraints)
        if self._is_inconclusive(trial, values[0]):
            return Observation(point, ObservationState.PENDING)
        return Observation(point, ObservationState.PRUNED, tuple(values), trial.constraints)

    def _is_inconclusive(self, pruned_trial: FrozenTrial, estimated_value: float) -> bool:
        """Return whether `pruned_trial` is feasible and its `estimated_value` is better than the reference median.

        An early report separates poor points from good ones, but among the good ones it favors fast convergence.
        """
        is_feasible = all(value <= 0 for value in pruned_trial.constraints.values())
        if not is_feasible or not self._reference_trials:
            return False
        median_value = median(trial.values[0] for trial in self._reference_trials)
        return self._primary_sign * (estimated_value - median_value) > 0

    def _get_point(self, trial: FrozenTrial) -> Cell | Point | None:
        """Return the point of `trial`, or None if it is outside the space or has no values yet."""
        try:
            cell = None if self._cell_space is None else self._cell_space.parse(trial.user_attrs["cell"])
        except KeyError, ValueError, TypeError:
            return None
        if not self._searched_space.dimensions:
            return cell
        values = self._searched_space.get_trial_values(trial)
        if values is None or (cell is None and all(value is None for value in values.values())):
            return None
        return Point(values, cell)


def estimate_final_value(pruned_trial: FrozenTrial, complete_trials: Sequence[FrozenTrial]) -> float:
    """Return an estimate of the final value of `pruned_trial`, or NaN if it reported nothing.

    This is quantile mapping: the estimate has the same rank among the final values of `complete_trials` as the last
    report has among their reports at the same step. Outside their range, the nearest offset applies, and without
    such reports, the estimate is the last report. Using that always would penalize a point for being stopped early.
    """
    step = pruned_trial.last_step
    if step is None:
        return math.nan
    value_pairs = np.array(
        [(trial.intermediate_values.get(step, math.nan), trial.value) for trial in complete_trials]
    ).reshape(-1, 2)
    finite_pairs = value_pairs[np.isfinite(value_pairs).all(axis=1)]
    step_values, final_values = np.sort(finite_pairs, axis=0).T
    last_report = pruned_trial.intermediate_values[step]
    offset = np.interp(last_report, step_values, final_values - step_values) if len(step_values) else 0
    return last_report + float(offset)
