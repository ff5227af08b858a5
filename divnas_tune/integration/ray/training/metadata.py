"""The description that the built-in trainable carries. Importing this module does not load the training package."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from divnas_tune.integration.ray.time_budget import TimeBudget

if TYPE_CHECKING:
    from divnas_tune.training.trial_spec import TrialSpec

METADATA_ATTRIBUTE = "divnas_metadata"
"""The attribute of a built-in trainable that holds its `TrainableMetadata`."""


@dataclass
class TrainableMetadata:
    """What the searcher knows about the built-in trainable before any trial runs.

    `cpu_spec` applies to trials without a GPU, and `gpu_spec` to the others. The object is pickled for every
    worker, so it must not hold the images.
    """

    cpu_spec: TrialSpec
    gpu_spec: TrialSpec
    is_gpu_share_checked: bool = False
    """Whether to skip the memory estimate, which takes seconds. The command chooses its GPU share by it."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """The values that must be unchanged in a resume. The command checks its settings separately."""
    min_worker_count: int = 1
    """The command knows how many trials will run concurrently, once its baseline has released a worker."""

    def get_trial_spec(self, gpu_share: float) -> TrialSpec:
        """Return the spec of a trial that requests `gpu_share` of a GPU."""
        return self.gpu_spec if gpu_share else self.cpu_spec

    def get_time_budget(self, steps: Sequence[int], has_rungs: bool) -> TimeBudget | None:
        """Return the trials' countdown as the budget of a search with `steps`, or None if it has no limit.

        Without `has_rungs`, every trial is a short training.
        """
        spec = self.cpu_spec  # Both specs have the same durations and countdown.
        if spec.countdown.seconds == math.inf:
            return None
        durations = None
        if spec.seconds:
            durations = {count: spec.seconds.get_seconds(has_rungs and count == steps[-1]) for count in steps}
        remaining_seconds = spec.countdown.get_remaining_seconds()
        return TimeBudget(spec.countdown.seconds, remaining_seconds, durations, self.min_worker_count)


def get_trainable_metadata(trainable: object) -> TrainableMetadata | None:
    """Return the metadata of `trainable`, or None unless it is the built-in trainable."""
    return getattr(trainable, METADATA_ATTRIBUTE, None)
