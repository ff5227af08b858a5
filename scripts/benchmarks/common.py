"""Argument parsing, process pools and table formatting that the benchmarks and experiments share."""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np

PROGRESS_INTERVAL_SECONDS = 30
MAX_CHUNK_COUNT = 2048


def run_in_parallel[T](
    function: Callable[..., T], argument_tuples: Sequence[tuple], worker_count: int | None = None
) -> list[T]:
    """Return `function(*arguments)` for each of `argument_tuples`, in order.

    The calls run in `worker_count` single-threaded processes, by default one for each core.
    """
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    chunk_size = 1 + len(argument_tuples) // MAX_CHUNK_COUNT
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"))
    try:
        results = []
        last_progress_time = time.monotonic()
        for result in pool.map(function, *zip(*argument_tuples, strict=True), chunksize=chunk_size):
            results.append(result)
            if time.monotonic() - last_progress_time > PROGRESS_INTERVAL_SECONDS:
                print(f"{len(results)} of {len(argument_tuples)} tasks done", file=sys.stderr)
                last_progress_time = time.monotonic()
        return results
    finally:
        pool.shutdown(cancel_futures=True)


def parse_positive_integer(argument: str) -> int:
    """Return the command-line `argument` as an integer of at least 1."""
    if not argument.isdecimal() or int(argument) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of 1 or more, got {argument!r}")
    return int(argument)


def get_seeds(arguments: argparse.Namespace) -> range:
    """Return the seeds that `--first-seed` and `--seeds` select in `arguments`."""
    return range(arguments.first_seed, arguments.first_seed + arguments.seeds)


def format_mean_and_error(values: Sequence[float] | np.ndarray) -> str:
    """Return the mean of `values` and its standard error, as "mean ± error". A single value has no error."""
    if len(values) == 1:
        return f"{values[0]:.3f}"
    standard_error = np.std(values, ddof=1) / len(values) ** 0.5
    return f"{np.mean(values):.3f} ± {standard_error:.3f}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `header` and `rows` as a Markdown table, the format that the documentation uses."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()
