"""Keeps torch's thread count within the cores that other processes leave free.

The threads of an operator wait for each other, so if one of them shares its core, several threads are far slower than
one: by a factor of 3 to 10 on two cores.
"""

import time
from collections.abc import Generator, Iterable
from typing import NamedTuple

import psutil
import torch

SAMPLE_INTERVAL_SECONDS = 0.5


class _UsageSample(NamedTuple):
    """A reading of the monotonic clock, and the core-seconds so far that no other process has used."""

    time: float
    available_seconds: float


def limit_threads_to_free_cores[T](items: Iterable[T]) -> Generator[T, None, None]:
    """Yield `items`, and between them lower torch's thread count to the number of free cores. Restore it at the end."""
    max_thread_count = torch.get_num_threads()
    if max_thread_count == 1:
        yield from items
        return
    previous_sample = _sample_usage()
    try:
        for item in items:
            if time.monotonic() - previous_sample.time >= SAMPLE_INTERVAL_SECONDS:
                sample = _sample_usage()
                available_seconds = sample.available_seconds - previous_sample.available_seconds
                free_core_count = round(available_seconds / (sample.time - previous_sample.time))
                torch.set_num_threads(min(max(free_core_count, 1), max_thread_count))
                previous_sample = sample
            yield item
    finally:
        torch.set_num_threads(max_thread_count)


def _sample_usage() -> _UsageSample:
    return _UsageSample(time.monotonic(), psutil.cpu_times().idle + time.process_time())
