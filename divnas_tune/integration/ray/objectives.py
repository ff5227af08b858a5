"""The metrics that a search optimizes, and their directions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

DEFAULT_METRIC = "_metric"
"""Tune's name for a bare number that a trainable returns."""

type OneOrMoreStrings = str | Sequence[str] | None


class MetricAndMode(NamedTuple):
    """The `metric` and `mode` as Tune's searchers hold them: two strings, or two lists for several objectives."""

    metric: OneOrMoreStrings
    mode: OneOrMoreStrings


@dataclass(frozen=True)
class Objectives:
    """The `names` of the objectives, and which of them are `known` without training."""

    names: Sequence[str]
    known: Sequence[Callable[[Any], float] | None] | None
    """The `known` option of `Search`. Trials need not report a known objective."""

    @property
    def reported_names(self) -> list[str]:
        """The objectives that each trial has to report."""
        functions = self.known or [None] * len(self.names)
        return [name for name, function in zip(self.names, functions, strict=False) if function is None]

    @property
    def label(self) -> str | list[str]:
        """The name, or the list of names, that a journal stores."""
        names = ["result" if name == DEFAULT_METRIC else name for name in self.names]
        return names if len(names) > 1 else names[0]

    def select_values(self, report: Mapping[str, Any]) -> list[Any]:
        """Return the value of each objective in `report`, with None for a missing one."""
        return [report.get(name) for name in self.names]


def to_list(strings: OneOrMoreStrings) -> list[str]:
    """Return `strings` as a list, which is empty for None."""
    if strings is None:
        return []
    if isinstance(strings, str):
        return [strings]
    return list(strings)


def normalize_metric_and_mode(metric: OneOrMoreStrings, mode: OneOrMoreStrings) -> MetricAndMode:
    """Return `metric` and `mode` as two strings or two lists. Raises ValueError if they do not pair up."""
    metrics = to_list(metric)
    modes = to_list(mode)
    if max(len(metrics), len(modes)) < 2:
        return MetricAndMode(next(iter(metrics), None), next(iter(modes), None))
    if len(metrics) != len(modes):
        raise ValueError(f"metric and mode must be lists of the same length, got {metric!r} and {mode!r}")
    if len(set(metrics)) < len(metrics):
        raise ValueError(f"metric names an objective twice: {metric!r}")
    return MetricAndMode(metrics, modes)


def merge_metric_and_mode(
    searcher_settings: MetricAndMode,
    tune_metric: str | None,
    tune_mode: str | None,
    names: tuple[str, str] = ("the searcher", "Tune"),
) -> MetricAndMode:
    """Return `searcher_settings`, with `tune_metric` and `tune_mode` in place of missing values.

    Tune takes a single objective, for its scheduler and its tables. Raises ValueError unless that is among the
    searcher's objectives. `names` says in the error message where the two settings come from.
    """
    metrics = to_list(searcher_settings.metric)
    index = metrics.index(tune_metric) if tune_metric in metrics else 0
    _check_agreement("metric", searcher_settings.metric, tune_metric, index, names)
    _check_agreement("mode", searcher_settings.mode, tune_mode, index, names)
    return MetricAndMode(searcher_settings.metric or tune_metric, searcher_settings.mode or tune_mode)


def _check_agreement(
    name: str, searcher_value: OneOrMoreStrings, tune_value: str | None, index: int, names: tuple[str, str]
) -> None:
    searcher_values = to_list(searcher_value)
    if searcher_values and tune_value and searcher_values[index] != tune_value:
        raise ValueError(
            f"{names[0]} has {name}={searcher_value!r} but {names[1]} has {name}={tune_value!r}; give only one"
        )
