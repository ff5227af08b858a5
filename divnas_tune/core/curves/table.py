"""The learning curves of one rung, which can be read at any step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from divnas_tune.core.jobs import Report

MAX_CACHED_STEPS = 256
SCORE_DIVISOR = 64
"""Curves hold scores divided by this, so that their differences and extrapolations cannot overflow."""


class Curve(NamedTuple):
    """The `scores` of a training, with shape (report_count, objective_count), at the ascending `steps`."""

    steps: np.ndarray
    scores: np.ndarray
    end_step: float
    """The last step at which the curve is defined. It is infinite for a training that ended by itself."""

    @classmethod
    def from_reports(cls, reports: Sequence[Report], signs: tuple[int, ...], is_final: bool = False) -> Curve:
        """Return the curve of `reports` without those that lack a value. `signs` converts values to scores."""
        reports = [report for report in reports if not any(map(math.isnan, report.values))]
        values = np.array([report.values for report in reports]).reshape(len(reports), len(signs))
        steps = np.array([report.step for report in reports], float)
        return cls(steps, values * signs / SCORE_DIVISOR, math.inf if is_final else steps.max(initial=0))

    def interpolate_scores(self, step: float) -> list[float]:
        """Return each objective's score at `step`: NaN after the end, and the first score before the first report."""
        if step > self.end_step:
            return [math.nan] * self.scores.shape[1]
        return [np.interp(step, self.steps, column) for column in self.scores.T]


class CurveTable:
    """The curves of a rung's results, in the order of those results, for `objective_count` objectives."""

    def __init__(self, objective_count: int) -> None:
        self.curves: list[Curve] = []
        self._objective_count = objective_count
        self._scores_by_step: dict[float, np.ndarray] = {}

    def get_scores(self, step: float) -> np.ndarray:
        """Return `interpolate_scores(step)` of each curve, with shape (len(curves), objective_count)."""
        if len(self._scores_by_step) > MAX_CACHED_STEPS:
            self._scores_by_step.clear()
        scores = self._scores_by_step.get(step, np.zeros((0, self._objective_count)))
        if new_curves := self.curves[len(scores) :]:
            scores = np.vstack([scores, [curve.interpolate_scores(step) for curve in new_curves]])
            self._scores_by_step[step] = scores
        return scores
