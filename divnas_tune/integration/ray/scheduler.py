"""The scheduler that gives `DiverseMBestSearcher` its rungs."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from divnas_tune.core.options import check_steps
from divnas_tune.integration.ray.objectives import DEFAULT_METRIC, MetricAndMode, merge_metric_and_mode
from divnas_tune.integration.ray.steps import read_time
from divnas_tune.utils.validation import check_count

if TYPE_CHECKING:
    from divnas_tune.integration.ray.trial_director import TrialDirector

DEFAULT_STEPS = (20, 600)


class DiversePromotionScheduler(FIFOScheduler):
    """Pauses, promotes and stops trials as `DiverseMBestSearcher` decides.

    With `max_t`, it replaces `ASHAScheduler` for an unchanged trainable. The search chooses where each trial pauses,
    never before `grace_period`. A promoted trial continues from its checkpoint, or starts again if it has none.

    With `steps`, the rungs are fixed, and each trial runs for `config["steps"]`. A promotion is a new trial, so the
    trainable can adapt its learning-rate schedule and its network to the rung. It trains from scratch, or with
    `continuation` from the checkpoint of the lower rung.

    `time_attr` is the reported key that counts steps: by default "steps_run" if the trainable reports it, and
    "training_iteration" otherwise. `metric` and `mode` go to the searcher. ASHA's `reduction_factor` and `brackets`
    have no effect, and give a warning.
    """

    # A pickle of an earlier release holds only `steps`, and takes these values from the class.
    max_t: int | None = None
    time_attr: str | None = None
    grace_period: int = 1
    continuation: bool | None = None
    mode: str | None = None
    _supports_buffered_results = False

    def __init__(
        self,
        *,
        max_t: int | None = None,
        time_attr: str | None = None,
        grace_period: int | None = None,
        steps: Sequence[int] | None = None,
        continuation: bool | None = None,
        metric: str | None = None,
        mode: str | None = None,
        reduction_factor: float | None = None,
        brackets: int | None = None,
    ) -> None:
        super().__init__()
        self.steps: tuple[int, ...] | None = None
        if max_t is None:
            if grace_period is not None:
                raise ValueError("grace_period needs max_t; with steps, the first rung is the minimum")
            if steps is None and time_attr is not None:
                raise ValueError(f"give max_t, the value of time_attr={time_attr!r} in a full training")
            self.steps = check_steps(DEFAULT_STEPS if steps is None else steps)
        elif steps is not None:
            raise ValueError(
                "give either max_t, for rungs that the search chooses, or steps, for fixed rungs"
            )
        else:
            self.max_t = _check_step_count("max_t", max_t)
            self.grace_period = _check_step_count("grace_period", 1 if grace_period is None else grace_period)
            if self.grace_period > self.max_t:
                raise ValueError(f"grace_period={grace_period} must not exceed max_t={max_t}")
        if not isinstance(time_attr, str | None):
            raise TypeError(f"time_attr must be a reported key such as 'epoch', got {time_attr!r}")
        if mode not in ("min", "max", None):
            raise ValueError(f"mode must be 'min' or 'max', got {mode!r}")
        for name, value in [("reduction_factor", reduction_factor), ("brackets", brackets)]:
            if value is not None:
                warnings.warn(
                    f"{name}={value} has no effect, because the search decides how many trials to promote; remove it",
                    stacklevel=2,
                )
        self.time_attr = time_attr
        self.continuation = continuation
        self._metric = metric
        self.mode = mode

    @property
    def metric(self) -> str | None:
        """The `metric` that this scheduler was given, if any."""
        return None if self._metric == DEFAULT_METRIC else self._metric

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        """Raise ValueError if Tune's `metric` or `mode` differs from this scheduler's. `spec` is ignored."""
        merge_metric_and_mode(
            MetricAndMode(self.metric, self.mode), metric, mode, names=("the scheduler", "Tune")
        )
        return True

    def build_search_options(self) -> dict[str, Any]:
        """Return the keywords of `Search` that this scheduler's arguments determine."""
        options = (
            {"steps": self.steps} if self.steps else {"max_steps": self.max_t, "min_steps": self.grace_period}
        )
        return options if self.continuation is None else {**options, "continuation": self.continuation}

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        """Raise ValueError if the config of `trial` names none of this scheduler's fixed rungs."""
        if self.steps and (trial.config.get("steps") not in self.steps or "full" not in trial.config):
            raise ValueError(
                "DiversePromotionScheduler got a trial with no rung; use it with "
                f"search_alg=DiverseMBestSearcher(steps={self.steps})"
            )

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict) -> str:
        """Return whether `trial` continues, pauses or stops after `result`."""
        if director := self._find_director(tune_controller):
            return director.decide_action(trial, result)
        has_finished = (read_time(result, self.time_attr) or 0) >= trial.config["steps"]
        return self.STOP if has_finished else self.CONTINUE

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Return a paused trial that the search has promoted, or else a pending trial, if there is any."""
        if self.max_t and (director := self._find_director(tune_controller)):
            for trial in director.list_promoted_trials():
                if trial.status == Trial.PAUSED:
                    return trial
        return next((trial for trial in tune_controller.get_trials() if trial.status == Trial.PENDING), None)

    def debug_string(self) -> str:
        """Return the line that describes this scheduler in Tune's status output."""
        if self.steps:
            return f"Using diverse promotion with rungs of {self.steps} steps."
        return f"Using diverse promotion with max_t={self.max_t}."

    def _find_director(self, tune_controller: Any) -> TrialDirector | None:
        """Return the searcher's director. Fixed rungs work without one, as on an unsupported release of Ray."""
        searcher = tune_controller.search_alg
        while hasattr(searcher, "searcher"):
            searcher = searcher.searcher
        director = searcher.get_trial_director() if hasattr(searcher, "get_trial_director") else None
        if director is None and self.max_t:
            raise ValueError(
                "DiversePromotionScheduler(max_t=...) takes its decisions from the searcher; "
                "use it with search_alg=DiverseMBestSearcher()"
            )
        return director


def _check_step_count(name: str, value: Any) -> int:
    """Return `value` as a positive integer. It may be a whole float, such as 1e6."""
    return check_count(name, int(value) if isinstance(value, float) and value.is_integer() else value)
