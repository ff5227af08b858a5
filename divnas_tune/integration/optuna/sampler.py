"""`DiverseMBestSampler`, which uses `Search` as an Optuna sampler."""

import math
import secrets
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers._base import _process_constraints_after_trial
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from divnas_tune.core.options import MAX_OBJECTIVES, Options, SearcherKeywords
from divnas_tune.integration.optuna.search_space import (
    PLAN_ATTRIBUTE,
    InferredSearchSpace,
    convert_to_dimension,
    get_planned_values,
    get_position_key,
)
from divnas_tune.integration.optuna.study_sync import StudySynchronizer
from search_spaces import Number, Point, Space
from search_spaces.config import get_cell

UNLIMITED_TRIALS = 10**9
MAX_CONSTRAINED_DRAWS = 1000
"""The maximum number of random values that `sample_independent` tests against the `constraint` function."""
MAX_PLANNING_ATTEMPTS = 8
"""The maximum number of attempts to find a point that no running trial has. Only an exhausted space needs all."""


class DiverseMBestSampler(optuna.samplers.BaseSampler):
    """An Optuna sampler that runs a single-rung `Search`, whose space and results come from the study's trials.

    With `space`, each trial also gets a cell, whose string is `trial.user_attrs["cell"]`. Pass `max_trials` in that
    case, so that the cells grow to full size within the study. `constraints_func` maps a finished trial to its
    constraint values, as for Optuna's built-in samplers. `options` are the keywords of `Search`.
    """

    def __init__(
        self,
        space: Space | None = None,
        *,
        constraints_func: Callable[[FrozenTrial], Sequence[float]] | None = None,
        **options: Unpack[SearcherKeywords],
    ) -> None:
        _check_arguments(space, constraints_func, options)
        if options.get("seed", 0) is None:  # As in Optuna's built-in samplers, None means a random seed.
            options["seed"] = secrets.randbits(32)
        self._initialize(space, {**options, "steps": 1}, constraints_func)

    def _initialize(
        self,
        cell_space: Space | None,
        search_keywords: dict[str, Any],
        constraints_func: Callable[[FrozenTrial], Sequence[float]] | None,
    ) -> None:
        self._cell_space = cell_space
        self._search_keywords = search_keywords
        self._constraints_func = constraints_func
        self._options = Options.from_keywords(search_keywords)
        self._synchronizer = StudySynchronizer(cell_space)
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        """Return the constructor's arguments. The keys are a stored format, independent of the attribute names."""
        return {
            "_cells": self._cell_space,
            "_options": self._search_keywords,
            "_constraints_func": self._constraints_func,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the sampler from `state`. Older pickles have no `_constraints_func`."""
        self._initialize(state["_cells"], state["_options"], state.get("_constraints_func"))

    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        """Plan `trial` now if it gets a cell, which the objective may read before it suggests a parameter."""
        if len(study.directions) > MAX_OBJECTIVES:
            raise ValueError(
                f"the sampler takes up to {MAX_OBJECTIVES} directions, got {len(study.directions)}"
            )
        if self._cell_space is not None:
            with self._lock:
                self._synchronizer.read_trials(study)
                self._plan_trial(study, trial, self._synchronizer.inferred_space)

    def after_trial(
        self, study: optuna.Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None
    ) -> None:
        """Store the values of `constraints_func` with `trial`."""
        if self._constraints_func is not None:
            _process_constraints_after_trial(self._constraints_func, study, trial, state)

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        """Return the parameters of `study` whose distributions are fixed, including conditional ones."""
        with self._lock:
            self._synchronizer.read_trials(study)
            return self._synchronizer.inferred_space.relative_distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        """Return the planned values of `trial` for the active parameters in `search_space`."""
        with self._lock:
            stored_trial = self._synchronizer.read_trials(study)[trial.number]
            planned_values = stored_trial.system_attrs.get(PLAN_ATTRIBUTE)
            if planned_values is None:
                inferred_space = self._synchronizer.inferred_space.replace_relative_distributions(
                    search_space
                )
                planned_values = self._plan_trial(study, trial, inferred_space)
        return {
            name: distribution.to_external_repr(planned_values[name])
            for name, distribution in search_space.items()
            if planned_values.get(name) is not None
        }

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        """Return a value of `param_distribution` for `param_name`, which is outside the relative search space.

        A parameter whose range varies gets its planned position in that range. Any other is sampled randomly.
        """
        dimension = convert_to_dimension(param_distribution)
        position = get_planned_values(trial).get(get_position_key(param_name))
        if position is not None and isinstance(dimension, Number):
            return dimension.from_unit(position)
        name_checksum = zlib.crc32(ascii(param_name).encode())
        rng = np.random.default_rng([self._options.seed, trial.number, name_checksum])
        for _ in range(MAX_CONSTRAINED_DRAWS):
            value = param_distribution.to_external_repr(dimension.sample(rng))
            # With a cell space, `constraint` applies to the cell and not to the parameters.
            if self._cell_space is not None or self._are_parameters_feasible(
                {**trial.params, param_name: value}
            ):
                break
        return value

    def _plan_trial(
        self, study: optuna.Study, trial: FrozenTrial, inferred_space: InferredSearchSpace
    ) -> dict[str, Any]:
        """Choose a point for `trial`, store it in `study`, and return its values by dimension key.

        This is optimistic concurrency: after storing the point, it rereads the study and retries if another worker
        has chosen the same point.
        """
        options = self._build_search_options(study, trial)
        should_store_cell = self._cell_space is not None and "cell" not in trial.user_attrs
        seeds = np.random.SeedSequence([self._options.seed, trial.number]).generate_state(
            MAX_PLANNING_ATTEMPTS
        )
        planned_values: dict[str, Any] = {}
        for seed in seeds.tolist():
            point = self._synchronizer.suggest_point(trial, inferred_space, options, seed)
            if point is None:
                break
            planned_values = point.values if isinstance(point, Point) else {}
            # Optuna has no public way for a sampler to write to a trial; its built-in samplers also use the storage.
            study._storage.set_trial_system_attr(trial._trial_id, PLAN_ATTRIBUTE, planned_values)
            if should_store_cell:
                cell_string = str(get_cell(point))
                study._storage.set_trial_user_attr(trial._trial_id, "cell", cell_string)
                trial.user_attrs["cell"] = cell_string
            self._synchronizer.read_trials(study)
            if not self._synchronizer.is_duplicate(point, trial):
                break
        return planned_values

    def _build_search_options(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, Any]:
        """Return the keywords of the `Search` that chooses the point of `trial`."""
        modes = tuple(
            "min" if direction == StudyDirection.MINIMIZE else "max" for direction in study.directions
        )
        planned_trial_count = math.ceil(
            min(self._options.max_trials or UNLIMITED_TRIALS, self._options.budget or UNLIMITED_TRIALS)
        )
        options = {**self._search_keywords, "mode": modes, "budget": None, "max_trials": planned_trial_count}
        if self._options.constraint:
            options["constraint"] = self._is_point_feasible
        if trial.number >= planned_trial_count:
            # A study may run beyond the planned trials. Its cells have finished growing by then.
            options["max_trials"] = UNLIMITED_TRIALS
            options["progressive"] = False
        return options

    def _is_point_feasible(self, point: Point) -> bool:
        """Apply the `constraint` function to the cell of `point`, or to its parameters if there are no cells."""
        if self._cell_space is not None:
            return self._search_keywords["constraint"](get_cell(point))
        return self._are_parameters_feasible(self._synchronizer.convert_to_parameters(point))

    def _are_parameters_feasible(self, parameters: dict[str, Any]) -> bool:
        try:
            return self._options.constraint is None or self._options.constraint(parameters)
        except KeyError:  # The function reads a parameter that the objective has not suggested yet.
            return True


def _check_arguments(space: object, constraints_func: object, options: Mapping[str, object]) -> None:
    if unsupported_names := {"steps", "mode", "promotions"} & options.keys():
        raise ValueError(
            f"the sampler has one rung and takes its direction from the study; omit {unsupported_names.pop()}"
        )
    if options.get("known") is not None:
        raise ValueError("a study's trials report all of its objectives; omit known")
    if not isinstance(space, Space | None):
        raise TypeError(f"space must be a search_spaces.Space, such as PNASSpace(), got {space!r}")
    for name in ("max_params", "max_multiply_adds"):
        if space is None and options.get(name) is not None:
            raise ValueError(f"{name}= applies to cells, so it needs a space; pass one or omit {name}")
    if constraints_func is not None and not callable(constraints_func):
        raise TypeError(f"constraints_func must be a function of a trial, got {constraints_func!r}")
