"""The options of a search and their validation."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from numbers import Real
from typing import Any, Literal, TypedDict

from divnas_tune.core.sampling.selection import check_delta, check_probability
from divnas_tune.core.surrogates.predictors import Predictor, check_predictor
from divnas_tune.utils.validation import check_count
from search_spaces.networks.layers import Cost

Mode = Literal["max", "min"]
MAX_OBJECTIVES = 4
FIRST_CHECK_FRACTION = 0.02
"""With `max_steps`, the fraction of the steps after which the first short trainings may be stopped."""
MAX_SHORT_STEP_FRACTION = 0.25
"""With `max_steps`, the largest fraction of the steps that a short training gets, unless `min_steps` is larger."""


def check_steps(steps: Any) -> tuple[int, ...]:
    """Return `steps`, one step count or an iterable of them, as a tuple with one entry per rung.

    Raise `ValueError` unless the counts are positive integers in strictly increasing order.
    """
    is_iterable = isinstance(steps, Iterable) and not isinstance(steps, str)
    step_counts = list(steps) if is_iterable else [steps]
    rung_steps = tuple(check_count("each of steps", step_count) for step_count in step_counts)
    if not rung_steps or any(lower >= higher for lower, higher in pairwise(rung_steps)):
        raise ValueError(f"steps must rise from rung to rung, such as (20, 600), got {rung_steps}")
    return rung_steps


class SearcherKeywords(TypedDict, total=False):
    """The keyword arguments that the Ray searcher and the Optuna sampler pass to `Options`, for type checkers."""

    delta: float | Literal["auto"]
    steps: int | Sequence[int]
    max_steps: int | None
    min_steps: int
    continuation: bool
    budget: float | None
    max_trials: int | None
    promotions: int | None
    predictor: str | Predictor
    beam: int | None
    p: float
    progressive: bool
    use_size: bool
    seed: int
    max_params: float | None
    max_multiply_adds: float | None
    network: dict[str, Any] | None
    constraint: Callable[[Any], bool] | None
    known: Sequence[Callable[[Any], float] | None] | None


class SearchKeywords(SearcherKeywords, total=False):
    """The keyword arguments of `Search`, for type checkers."""

    mode: Mode | Sequence[Mode]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The validated and normalized keyword arguments of `Search`. `docs/reference.md` describes each of them."""

    delta: float | Literal["auto"] = "auto"
    mode: Mode | tuple[Mode, ...] = "max"
    steps: tuple[int, ...] = (20, 600)
    """The rungs. With `max_steps`, they are derived from it."""
    max_steps: int | None = None
    min_steps: int = 1
    continuation: bool = False
    budget: float | None = None
    max_trials: int | None = None
    promotions: int | None = None
    predictor: str | Predictor = "gp"
    beam: int | None = None
    p: float = 1.0
    progressive: bool = True
    use_size: bool = True
    seed: int = 0
    max_params: int | None = None
    max_multiply_adds: int | None = None
    network: dict[str, Any] | None = None
    constraint: Callable[[Any], bool] | None = None
    known: tuple[Callable[[Any], float] | None, ...] | None = None
    network_costs: Callable[[Any], Sequence[Cost]] | None = None
    """Maps a point to the cost of each network that it is trained in, and overrides `network`.

    Only the built-in trainable sets it.
    """

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Options:
        """Return the options for `keywords`. An unknown name raises a `TypeError` that lists the valid ones."""
        option_names = [field.name for field in fields(cls)]
        if unknown_names := [name for name in keywords if name not in option_names]:
            option_names.remove("network_costs")
            raise TypeError(
                f"unknown option {unknown_names[0]!r}; the search's options are {', '.join(option_names)}"
            )
        if keywords.get("max_steps") is not None and "steps" not in keywords:
            return cls(
                **keywords, steps=_list_rung_steps(keywords.get("min_steps", 1), keywords["max_steps"])
            )
        return cls(**keywords)

    def __post_init__(self) -> None:
        normalized: dict[str, Any] = {
            "steps": check_steps(self.steps),
            "p": check_probability(self.p),
            "seed": check_count("seed", self.seed, 0),
        }
        normalized["min_steps"] = check_count("min_steps", self.min_steps)
        if self.max_steps is not None:
            normalized["max_steps"] = check_count("max_steps", self.max_steps)
            for name in ("promotions", "beam"):
                if getattr(self, name) is not None:
                    raise ValueError(f"{name} needs fixed rungs; give steps instead of max_steps")
        elif self.min_steps != 1:
            raise ValueError("min_steps needs max_steps; with steps, the first rung is the minimum")
        if not isinstance(self.continuation, bool):
            raise ValueError(f"continuation must be True or False, got {self.continuation!r}")
        if self.delta != "auto":
            normalized["delta"] = check_delta(self.delta, "'auto' or ")
        for name in ("max_trials", "promotions", "beam"):
            if (count := getattr(self, name)) is not None:
                normalized[name] = check_count(name, count)
        for name in ("max_params", "max_multiply_adds"):
            if (size_limit := getattr(self, name)) is not None:
                normalized[name] = _check_size_limit(name, size_limit)
        if not isinstance(self.network, dict | None):
            raise ValueError(f"network must be a dict such as {{'preset': 'mobile'}}, got {self.network!r}")
        if self.constraint is not None and not callable(self.constraint):
            raise ValueError(
                f"constraint must be a function that returns True or False, got {self.constraint!r}"
            )
        normalized["mode"] = self._check_mode()
        if self.known is not None:
            normalized["known"] = _check_known_objectives(self.known, len(self.modes))
        if self.budget is not None:
            normalized["budget"] = _check_budget(self.budget, () if self.max_steps else normalized["steps"])
        check_predictor(self.predictor)
        for name, value in normalized.items():
            object.__setattr__(self, name, value)

    def get_rung_index(self, steps: int | None) -> int:
        """Return the index of the rung that trains for `steps` steps, or 0 if `steps` is None."""
        if steps is None:
            return 0
        if steps not in self.steps:
            raise ValueError(f"steps must be one of this search's rungs {self.steps}, got {steps!r}")
        return self.steps.index(steps)

    @property
    def has_own_rungs(self) -> bool:
        """Whether the search decides how long a training runs. Otherwise any other scheduler may."""
        return len(self.steps) > 1 or self.max_steps is not None

    @property
    def max_jobs(self) -> int | None:
        """The limit on the number of jobs, which is `max_trials` unless that counts cells."""
        return None if self.max_steps else self.max_trials

    @property
    def max_cells(self) -> int | None:
        """The limit on the number of distinct cells, which is `max_trials` in a search with `max_steps`."""
        return self.max_trials if self.max_steps else None

    @property
    def modes(self) -> tuple[Mode, ...]:
        """The mode of each objective."""
        return tuple(self.mode) if isinstance(self.mode, tuple | list) else (self.mode,)

    @property
    def signs(self) -> tuple[int, ...]:
        """For each objective, the factor (1 or -1) that converts its values to scores, where higher is better."""
        return tuple(1 if mode == "max" else -1 for mode in self.modes)

    @property
    def primary_sign(self) -> int:
        """The sign of the first objective."""
        return self.signs[0]

    def _check_mode(self) -> Mode | tuple[Mode, ...]:
        """Return `mode` as a string for one objective, or as a tuple for several."""
        modes = self.modes
        if not 0 < len(modes) <= MAX_OBJECTIVES or any(mode not in ("max", "min") for mode in modes):
            raise ValueError(
                f"mode must be 'max' or 'min', or up to {MAX_OBJECTIVES} of them, got {self.mode!r}"
            )
        return modes if len(modes) > 1 else modes[0]


def _list_rung_steps(min_steps: object, max_steps: object) -> tuple[int, ...]:
    """Return the steps of a short training, which spans two doublings where they fit, and of a full one."""
    last_step = check_count("max_steps", max_steps)
    first_step = check_count("min_steps", min_steps)
    if first_step > last_step:
        raise ValueError(f"min_steps={first_step} must not exceed max_steps={last_step}")
    first_step = max(first_step, round(FIRST_CHECK_FRACTION * last_step))
    short_steps = next(
        (steps for steps in (4 * first_step, 2 * first_step) if steps <= MAX_SHORT_STEP_FRACTION * last_step),
        first_step,
    )
    return tuple(sorted({short_steps, last_step}))


def _check_size_limit(name: str, size_limit: object) -> int:
    if not isinstance(size_limit, Real) or not 1 <= float(size_limit) < math.inf:
        raise ValueError(f"{name} must be a finite number of 1 or more, got {size_limit!r}")
    return int(float(size_limit))


def _check_known_objectives(known: object, objective_count: int) -> tuple[Callable[[Any], float] | None, ...]:
    functions = tuple(known) if isinstance(known, tuple | list) else ()
    has_valid_entries = all(function is None or callable(function) for function in functions)
    if len(functions) != objective_count or all(functions) or not has_valid_entries:
        raise ValueError(
            "known needs a function of the cell or None for each objective, with None for at least one, "
            f"such as (None, get_latency), got {known!r}"
        )
    return functions


def _check_budget(budget: float, steps: tuple[int, ...]) -> float:
    if not isinstance(budget, Real) or not 1 <= budget < math.inf:
        raise ValueError(f"budget counts full trainings, so it must be finite and at least 1, got {budget!r}")
    if steps and budget * steps[-1] <= sum(steps[:-1]):
        raise ValueError(
            f"budget={budget} is spent before a cell reaches the last rung of steps={steps}; increase it"
        )
    return float(budget)
