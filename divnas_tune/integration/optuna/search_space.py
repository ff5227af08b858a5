"""Inference of a search space from a study's trials.

An Optuna objective declares no space: it suggests parameters as it runs (define-by-run). Each parameter becomes a
dimension. A dimension's key is the parameter's name, or `get_position_key(name)` if its range varies between trials.
Values are in Optuna's internal representation, where a categorical value is its index.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from search_spaces import Choice, ConfigSpace, Number, Space
from search_spaces.dimensions import get_label

PLAN_ATTRIBUTE = "divnas_tune:plan"
"""The system attribute with a trial's planned values, which other workers read before the trial suggests them."""


def convert_to_dimension(distribution: BaseDistribution) -> Choice | Number:
    """Return the dimension that is equivalent to the Optuna `distribution`."""
    if isinstance(distribution, CategoricalDistribution):
        return Choice(tuple(map(get_label, distribution.choices)))
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    is_integer = isinstance(distribution, IntDistribution)
    return Number(distribution.low, distribution.high, distribution.log, distribution.step, is_integer)


def get_position_key(name: str) -> str:
    """Return the dimension key of the parameter `name` if its range varies between trials.

    Such a parameter is searched as a relative position in its range, from 0 to 1.
    """
    return f"{name} (position)"


def get_planned_values(trial: FrozenTrial) -> Mapping[str, Any]:
    """Return the values that the sampler planned for `trial`, by dimension key. They are empty before planning."""
    return trial.system_attrs.get(PLAN_ATTRIBUTE, {})


class Condition(NamedTuple):
    """The values of the dimension `parent` for which the objective suggests a conditional parameter.

    The bounds are exclusive. Only observed counterexamples are excluded, so an unseen value meets the condition.
    """

    parent: str
    excluded_indices: frozenset[int] = frozenset()
    lower_bound: float = -math.inf
    upper_bound: float = math.inf

    def is_met(self, values: Mapping[str, Any]) -> bool:
        """Return whether `parent` is active in `values` and has a value that meets the condition."""
        value = values[self.parent]
        if value is None or value in self.excluded_indices:
            return False
        return self.lower_bound < value < self.upper_bound


@dataclass(frozen=True)
class InferredSearchSpace:
    """The parameters of a study, with their distributions and the conditions under which they are suggested."""

    distributions: dict[str, BaseDistribution | None] = field(default_factory=dict)
    """The distribution of each parameter by name, or None if it varies. Parents precede their children."""
    conditions: dict[str, Condition] = field(default_factory=dict)
    """The condition of each conditional dimension, by key."""

    @classmethod
    def from_trials(cls, trials: Sequence[FrozenTrial]) -> InferredSearchSpace:
        """Return the space that explains `trials`, omitting parameters that the objective no longer suggests."""
        distributions = _infer_distributions(trials)
        unconditional_space = cls(dict(distributions))
        trial_values = [
            unconditional_space._get_suggested_values(trial) for trial in trials if _has_all_parameters(trial)
        ]
        conditions: dict[str, Condition] = {}
        parent_dimensions: dict[str, Choice | Number] = {}
        for key, dimension in unconditional_space.dimensions.items():
            is_present = [key in values for values in trial_values]
            if all(is_present):
                parent_dimensions[key] = dimension
            elif condition := _infer_condition(key, parent_dimensions, trial_values):
                conditions[key] = condition
                parent_dimensions[key] = dimension
            elif not is_present[-1] and _is_last_entry_stable(is_present):
                del distributions[unconditional_space._names_by_key[key]]
        return cls(distributions, conditions)

    @cached_property
    def dimensions(self) -> dict[str, Choice | Number]:
        """The searched dimensions, by key. A parameter with a single possible value has none."""
        dimensions = {}
        for key, name in self._names_by_key.items():
            distribution = self.distributions[name]
            dimensions[key] = Number(0.0, 1.0) if distribution is None else convert_to_dimension(distribution)
        return dimensions

    @property
    def relative_distributions(self) -> dict[str, BaseDistribution]:
        """The distributions that can be sampled before a trial suggests them: Optuna's relative search space."""
        return {
            name: distribution
            for name, distribution in self.distributions.items()
            if distribution is not None and not distribution.single()
        }

    def replace_relative_distributions(
        self, relative_distributions: Mapping[str, BaseDistribution]
    ) -> InferredSearchSpace:
        """Return a copy with `relative_distributions`, from which a wrapping sampler may have removed parameters."""
        retained_distributions = {
            name: distribution
            for name, distribution in self.distributions.items()
            if name in relative_distributions or distribution is None
        }
        distributions = {**retained_distributions, **relative_distributions}
        keys = InferredSearchSpace(distributions).dimensions.keys()
        conditions = {
            key: condition for key, condition in self.conditions.items() if {key, condition.parent} <= keys
        }
        return InferredSearchSpace(distributions, conditions)

    def build_space(self, cell_space: Space | None) -> Space | None:
        """Return the joint space of the dimensions and `cell_space`, or None if there is neither."""
        return _ConditionalConfigSpace(self, cell_space) if self.dimensions else cell_space

    def is_active(self, key: str, values: Mapping[str, Any]) -> bool:
        """Return whether the dimension `key` has a value, given the `values` of the dimensions before it."""
        return key not in self.conditions or self.conditions[key].is_met(values)

    def is_consistent_with(self, trial: FrozenTrial) -> bool:
        """Return whether `trial` suggested exactly the parameters and distributions that this space predicts."""
        if not trial.distributions.copy().items() <= self.distributions.items():
            return False
        values = dict.fromkeys(self.dimensions) | self._get_suggested_values(trial)
        if not _has_all_parameters(trial):
            return True
        return all(self.is_active(key, values) == (value is not None) for key, value in values.items())

    def get_trial_values(self, trial: FrozenTrial) -> dict[str, Any] | None:
        """Return the value of each dimension in `trial`, or None if any value is out of range.

        A suggested value takes precedence over an enqueued one, and that over a planned one. A dimension that is
        inactive or has none of these gets None.
        """
        distributions = self.relative_distributions
        enqueued_values = {
            name: distributions[name].to_internal_repr(value)
            for name, value in trial.system_attrs.get("fixed_params", {}).items()
            if name in distributions and _is_representable(distributions[name], value)
        }
        available_values = {
            **get_planned_values(trial),
            **enqueued_values,
            **self._get_suggested_values(trial),
        }
        values: dict[str, Any] = dict.fromkeys(self.dimensions)
        for key, dimension in self.dimensions.items():
            value = available_values.get(key)
            if value is None or not self.is_active(key, values):
                continue
            if isinstance(dimension, Choice):
                values[key] = int(value)
            elif dimension.contains(value):
                values[key] = dimension.canonicalize(value)
            else:
                return None
        return values

    @cached_property
    def _names_by_key(self) -> dict[str, str]:
        """The parameter name of each dimension."""
        names_by_key = {}
        for name, distribution in self.distributions.items():
            if distribution is None:
                names_by_key[get_position_key(name)] = name
            elif not distribution.single():
                names_by_key[name] = name
        return names_by_key

    def _get_suggested_values(self, trial: FrozenTrial) -> dict[str, float]:
        """Return the values that `trial` has suggested so far, by dimension key."""
        values = {}
        for key, name in self._names_by_key.items():
            if name not in trial.params:
                continue
            value = trial.params[name]
            distribution = self.distributions[name]
            if distribution is not None:
                if _is_representable(distribution, value):
                    values[key] = distribution.to_internal_repr(value)
                continue
            dimension = convert_to_dimension(trial.distributions[name])
            if isinstance(dimension, Number):
                # Rounding makes `to_unit` inexact, so the planned position is kept if it produced the value.
                planned_position = get_planned_values(trial).get(key)
                if planned_position is not None and dimension.from_unit(planned_position) == value:
                    values[key] = planned_position
                else:
                    values[key] = dimension.to_unit(value)
        return values


class _ConditionalConfigSpace(ConfigSpace):
    """A `ConfigSpace` whose dimensions and conditions are those of `inferred_space`."""

    def __init__(self, inferred_space: InferredSearchSpace, cell_space: Space | None) -> None:
        super().__init__(inferred_space.dimensions, cells=cell_space)
        self._inferred_space = inferred_space

    def is_active(self, name: str, earlier_values: Mapping[str, Any]) -> bool:
        """Return whether `earlier_values` meet the inferred condition of the dimension `name`."""
        return self._inferred_space.is_active(name, earlier_values)


def _is_representable(distribution: BaseDistribution, value: Any) -> bool:
    try:
        distribution.to_internal_repr(value)
    except ValueError:
        return False
    return True


def _has_all_parameters(trial: FrozenTrial) -> bool:
    """Return whether `trial` has suggested all its parameters. One that ended without any value may not have."""
    return trial.state.is_finished() and (
        trial.state == TrialState.COMPLETE or bool(trial.intermediate_values)
    )


def _infer_distributions(trials: Sequence[FrozenTrial]) -> dict[str, BaseDistribution | None]:
    """Return each parameter's current distribution, or None if it varies, with the most frequent parameters first."""
    histories: dict[str, list[BaseDistribution]] = {}
    for trial in trials:
        # The copy guards against a running trial's thread adding a parameter.
        for name, distribution in trial.distributions.copy().items():
            histories.setdefault(name, []).append(distribution)
    # A parent occurs in every trial that its child occurs in, so this order puts parents first.
    names = sorted(histories, key=lambda name: -len(histories[name]))
    return {name: histories[name][-1] if _is_last_entry_stable(histories[name]) else None for name in names}


def _is_last_entry_stable(history: Sequence[object]) -> bool:
    """Return whether the last entry of `history` has replaced the others, rather than alternating with them.

    That holds if all entries are equal, or if its final run is longer than both 1 and the span between its first
    occurrence and that run.
    """
    last_entry = history[-1]
    run_length = next((count for count, entry in enumerate(reversed(history)) if entry != last_entry), None)
    if run_length is None:
        return True
    alternation_length = len(history) - history.index(last_entry) - run_length
    return run_length > max(1, alternation_length)


def _infer_condition(
    child_key: str,
    parent_dimensions: Mapping[str, Choice | Number],
    trial_values: Sequence[Mapping[str, float]],
) -> Condition | None:
    """Return a condition that separates the `trial_values` with `child_key` from those without it, or None.

    Of the `parent_dimensions` that separate them, the one with the fewest distinct values is chosen.
    """
    distinct_value_counts: dict[Condition, int] = {}
    for parent_key, dimension in parent_dimensions.items():
        active_values = [values.get(parent_key, math.nan) for values in trial_values if child_key in values]
        inactive_values = {
            values[parent_key] for values in trial_values if child_key not in values and parent_key in values
        }
        if not active_values or any(map(math.isnan, active_values)):
            continue
        if isinstance(dimension, Choice):
            condition = Condition(parent_key, excluded_indices=frozenset(map(int, inactive_values)))
        else:
            min_active_value = min(active_values)
            lower_values = {value for value in inactive_values if value < min_active_value}
            condition = Condition(
                parent_key,
                lower_bound=max(lower_values, default=-math.inf),
                upper_bound=min(inactive_values - lower_values, default=math.inf),
            )
        if all(condition.is_met({parent_key: value}) for value in active_values):
            distinct_value_counts[condition] = len(inactive_values.union(active_values))
    return min(distinct_value_counts, key=distinct_value_counts.__getitem__, default=None)
