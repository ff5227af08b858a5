"""The colors and legend labels by which the figures distinguish short from full trainings."""

from collections.abc import Iterable
from typing import NamedTuple

from divnas_tune.core.jobs import Result
from divnas_tune.core.search import Search
from divnas_tune.report.trials import get_rung_index, has_unequal_lengths

FIRST_RUNG_COLOR = "#0072b2"
MIDDLE_RUNG_COLOR = "#009e73"
LAST_RUNG_COLOR = "#d55e00"
FOREGROUND_COLOR = "#1f2933"
MUTED_COLOR = "#9aa5b1"


class ResultStyle(NamedTuple):
    """The appearance of a group of results. Styles sort in the order in which they are drawn."""

    order: int
    color: str
    label: str


STOPPED_STYLE = ResultStyle(0, MUTED_COLOR, "stopped")


class ResultStyles:
    """The styles of the results of `search`: one for the first rung, one for the last, and one for all between."""

    def __init__(self, search: Search) -> None:
        self._search = search
        steps = search.options.steps
        self._full_length = None
        if has_unequal_lengths(search):
            self._full_length = max(result.steps for result in search.results if result.ok)
            labels = ["fewer steps", "", format_steps(self._full_length)]
        elif len(steps) <= 2:
            labels = ["short", "", "full"]
        else:
            middle_label = format_steps(steps[-2])
            if len(steps) > 3:
                middle_label = f"{steps[1]:,} to {middle_label}"
            labels = [format_steps(steps[0]), middle_label, format_steps(steps[-1])]
        colors = (FIRST_RUNG_COLOR, MIDDLE_RUNG_COLOR, LAST_RUNG_COLOR)
        self._first, self._middle, self._last = map(ResultStyle, (1, 2, 3), colors, labels, strict=True)

    def get_rung_style(self, rung_index: int) -> ResultStyle:
        """Return the style of the rung `rung_index`."""
        if rung_index == 0:
            return self._first
        return self._last if rung_index == len(self._search.options.steps) - 1 else self._middle

    def get_style(self, result: Result) -> ResultStyle:
        """Return the style of the successful `result`."""
        rung_index = get_rung_index(self._search, result)
        if rung_index is None:
            return STOPPED_STYLE
        return self._last if result.steps == self._full_length else self.get_rung_style(rung_index)

    def group_indices(self, results: Iterable[Result | None]) -> dict[ResultStyle, list[int]]:
        """Return the indices of the successful `results` by their style, in drawing order."""
        groups: dict[ResultStyle, list[int]] = {}
        for index, result in enumerate(results):
            if result and result.ok:
                groups.setdefault(self.get_style(result), []).append(index)
        return dict(sorted(groups.items()))


def format_steps(step_count: float) -> str:
    """Return `step_count` with its unit, such as "1 step" or "1,200 steps"."""
    return "1 step" if step_count == 1 else f"{step_count:,.10g} steps"
