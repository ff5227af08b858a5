"""The remaining time of a search, shared by the driver and every trial."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

from divnas_tune.utils.files import write_atomically


@dataclass(frozen=True)
class Countdown:
    """A time limit of `seconds`, counted from `started_at` on the `time.time` clock, which machines share.

    With `marker_path`, a file on shared storage, it instead counts from the first call of `start` in any process.
    """

    seconds: float = math.inf
    started_at: float = 0.0
    marker_path: Path | None = None

    def start(self) -> None:
        """Write the current time to `marker_path`, unless the countdown has already started."""
        if self.marker_path and not self.marker_path.exists():
            write_atomically(self.marker_path, str(time.time()).encode())

    def get_remaining_seconds(self) -> float:
        """Return the seconds until the deadline, which are negative after it."""
        if self.marker_path is None:
            return self.started_at + self.seconds - time.time()
        if not self.marker_path.exists():
            return self.seconds
        return float(self.marker_path.read_bytes()) + self.seconds - time.time()
