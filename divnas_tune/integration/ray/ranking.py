"""Makes Tune's choice of the best trial agree with the search's."""

import math
import warnings

from ray.tune.experiment import Trial

from divnas_tune.core.jobs import Result
from divnas_tune.core.search import ShortResultWarning
from divnas_tune.integration.ray.internals import TuneControllerProxy
from divnas_tune.integration.ray.result_parsing import get_last_metric
from divnas_tune.integration.ray.trial_registry import TrialRegistry

FRONT_INDEX_KEY = "front_index"
"""Under this key, the last result of each trial on the Pareto front holds its index in that front."""


class TrialRanking:
    """Excludes the trials of `controller` that cannot be the best in `registry` from Tune's comparisons.

    `get_best_result` compares the "last" entry in each trial's summary of a metric, and skips an infinite one. That
    entry is set to the worst infinity for a trial that is unfinished, failed or short. Its reports and its logs keep
    their values. Tune saves the summaries, so this also holds for results that are read from the directory.
    """

    def __init__(self, controller: TuneControllerProxy, registry: TrialRegistry) -> None:
        self._controller = controller
        self._registry = registry
        self._changed_trials: set[Trial] = set()
        self._results: dict[Trial, Result] = {}
        """The last result of each trial."""
        self._front: list[Result] = []
        self._front_indices: dict[Trial, int] = {}
        self._result_count = 0

    def mark_changed(self, trial: Trial) -> None:
        """Have the next `update_trials` process `trial`, whose summaries a report has overwritten."""
        self._changed_trials.add(trial)

    def update_trials(self) -> None:
        """Bring the summaries and the front indices of the trials up to date."""
        if self._registry.result_count != self._result_count:
            self._read_results()
        for trial in self._changed_trials:
            self._update_trial(trial)
        self._changed_trials.clear()

    def _read_results(self) -> None:
        search = self._registry.search
        for result in search.results[self._result_count :]:
            for trial in self._list_trials(result):
                self._results[trial] = result
                self._changed_trials.add(trial)
        self._result_count = self._registry.result_count
        with warnings.catch_warnings(action="ignore", category=ShortResultWarning):
            front = search.front
        if [result.job.id for result in front] != [result.job.id for result in self._front]:
            self._front = front
            self._front_indices = {
                trials[0]: index
                for index, result in enumerate(front)
                if (trials := self._list_trials(result))
            }
            self._changed_trials.update(self._controller.trials)

    def _list_trials(self, result: Result) -> list[Trial]:
        trial_id = self._registry.get_trial_id(result.job)
        return (self._controller.get_trial_group(trial_id) or []) if trial_id else []

    def _is_comparable(self, trial: Trial) -> bool:
        """Return whether Tune may choose `trial` as the best by any objective."""
        if not self._front:
            return True
        result = self._results.get(trial)
        if result is None or not result.ok:
            return False
        if trial in self._front_indices or result.job.id == self._front[0].job.id:
            return True
        options = self._registry.search.options
        is_full = result.is_final or (result.job.steps == options.steps[-1] and not result.is_stopped)
        # This excludes a tie, which Tune would break in another way, and a trial that another scheduler stopped.
        return is_full and options.primary_sign * (self._front[0].value - result.value) > 0

    def _update_trial(self, trial: Trial) -> None:
        if not trial.has_reported_at_least_once:
            return
        is_comparable = self._is_comparable(trial)
        front_index = self._front_indices.get(trial)
        has_changed = trial.last_result.pop(FRONT_INDEX_KEY, None) != front_index
        if front_index is not None:
            trial.last_result[FRONT_INDEX_KEY] = front_index
        for name, sign in zip(
            self._registry.objectives.names, self._registry.search.options.signs, strict=True
        ):
            if summary := trial.metric_analysis.get(name):
                value = get_last_metric(trial, name) if is_comparable else -sign * math.inf
                has_changed |= summary["last"] != value
                summary["last"] = value
        if has_changed:
            self._controller.mark_trial_changed(trial)
