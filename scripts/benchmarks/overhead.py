"""Measures the time and memory of the search itself, compared with Optuna's GP sampler."""

import signal
import time
import traceback
from argparse import Namespace
from collections import Counter
from itertools import islice
from types import FrameType

import numpy as np
import psutil
import torch

from benchmarks.baselines import BASELINES
from benchmarks.common import print_table
from benchmarks.tasks import Task, load_task
from divnas_tune import Search
from search_spaces import PNASSpace

JOB_COUNTS = (100, 1000, 10_000, 50_000)
CELL_COUNTS_WITH_REPORTS = (100, 1000, 5000)
WARMUP_TRIAL_COUNT = 12
GP_BASELINE = BASELINES["optuna-gp"]
CUSTOM_SPACE_TASK_NAMES = ("nlp", "darts-surrogate")
USER_CODE_MODULES = ("benchmarks.tasks", "benchmarks.darts", "benchmarks.custom_spaces")
SAMPLING_INTERVAL_SECONDS = 0.002


def _time_gp_sampler(task: Task) -> float:
    """Return the mean seconds per trial of Optuna's GP sampler, after a warm-up run that pays for its imports."""
    list(islice(GP_BASELINE.propose(task, task.steps[0], 0), WARMUP_TRIAL_COUNT))
    start_time = time.perf_counter()
    list(islice(GP_BASELINE.propose(task, task.steps[0], 10_000), GP_BASELINE.max_proposals))
    return (time.perf_counter() - start_time) / GP_BASELINE.max_proposals


def _time_jobs(search: Search, seed: int) -> list[float]:
    """Run `search` on a synthetic objective, and return the seconds of each iteration of the ask/tell loop."""
    rng = np.random.default_rng(seed)
    durations = []
    is_finished = search.finished
    while not is_finished:
        start_time = time.perf_counter()
        job = search.ask()
        assert job is not None
        search.tell(job, str(job.cell).count("sep") - str(job.cell).count("(0)") / 3 + rng.normal())
        is_finished = search.finished  # Timed too, because a user's loop reads it for every job.
        durations.append(time.perf_counter() - start_time)
    return durations


def _time_reports(cell_count: int) -> list[float]:
    """Run a search of `cell_count` cells with `max_steps`, and return the seconds of each call to `report`."""
    rng = np.random.default_rng(0)
    search = Search(PNASSpace(), max_steps=50, continuation=True, max_trials=cell_count)
    durations = []
    while job := search.ask():
        for step in range(job.resume_step + 1, job.steps + 1):
            value = str(job.cell).count("sep") - 1 / step + 0.1 * rng.normal()
            start_time = time.perf_counter()
            should_continue = search.report(job, step, value)
            durations.append(time.perf_counter() - start_time)
            if not should_continue:
                break
        search.tell(job, value)
    return durations


def _classify_stack(frame: FrameType | None) -> str:
    """Return what the stack of `frame` executes: "search", "graph", "objective" or "other" user code."""
    function_names = [
        stack_frame.f_code.co_name
        for stack_frame, _ in traceback.walk_stack(frame)
        if stack_frame.f_globals["__name__"] in USER_CODE_MODULES
    ]
    if not function_names:
        return "search"
    if any(name.endswith("_graph") for name in function_names):
        return "graph"
    if function_names[-1] == "evaluate":  # The outermost call is `Task.evaluate`.
        return "objective"
    return "other"


def _profile_custom_space(task: Task) -> list[str]:
    """Return the milliseconds per job, and the fractions spent in `graph()` and in the space's other methods.

    This is the first search of the space, so no features are cached. The stack is sampled, because a tracing
    profiler would slow `graph()` more than the other code.
    """
    sample_counts = Counter[str]()

    def record_sample(signal_number: int, frame: FrameType | None) -> None:
        sample_counts[_classify_stack(frame)] += 1

    signal.signal(signal.SIGPROF, record_sample)
    signal.setitimer(signal.ITIMER_PROF, SAMPLING_INTERVAL_SECONDS, SAMPLING_INTERVAL_SECONDS)
    search = Search(task.space, steps=task.steps, budget=20, seed=10_000)
    start_time = time.perf_counter()
    while (job := search.ask()) is not None:
        search.tell(job, task.evaluate(job.cell, job.steps).value)
    signal.setitimer(signal.ITIMER_PROF, 0)
    seconds = time.perf_counter() - start_time
    overhead_sample_count = sample_counts.total() - sample_counts["objective"]
    return [
        f"{1e3 * seconds / search.trial_count:.1f}",
        f"{sample_counts['graph'] / overhead_sample_count:.0%}",
        f"{sample_counts['other'] / overhead_sample_count:.0%}",
    ]


def main(arguments: Namespace) -> None:
    """Print the overhead in the PNAS space for each of `JOB_COUNTS`, then in two user-defined spaces."""
    torch.set_num_threads(1)
    gp_seconds = _time_gp_sampler(load_task(arguments.table_directory, "cifar10"))
    print(
        f"Optuna's GPSampler: {1e3 * gp_seconds:.1f} ms per trial "
        f"over {GP_BASELINE.max_proposals} NAS-Bench-201 trials\n"
    )
    initial_memory = psutil.Process().memory_info().rss
    rows = []
    for job_count in JOB_COUNTS:
        search = Search(PNASSpace(), max_trials=job_count, seed=job_count)
        durations = _time_jobs(search, seed=job_count)
        added_megabytes = (psutil.Process().memory_info().rss - initial_memory) / 2**20
        mean_seconds = np.mean(durations)
        rows.append(
            [
                f"{job_count:,}",
                f"{1e3 * mean_seconds:.2f}",
                f"{1e3 * max(durations):.0f}",
                f"{mean_seconds / gp_seconds:.3f}",
                f"{added_megabytes:.0f}",
            ]
        )
    print_table(["PNAS jobs", "Mean ms", "Longest ms", "Relative to GPSampler", "Memory added, MB"], rows)

    rows = []
    for cell_count in CELL_COUNTS_WITH_REPORTS:
        start_time = time.perf_counter()
        milliseconds = 1e3 * np.array(_time_reports(cell_count))
        relative_time = (time.perf_counter() - start_time) / cell_count / gp_seconds
        rows.append(
            [
                f"{cell_count:,}",
                f"{milliseconds.mean():.2f}",
                f"{np.quantile(milliseconds, 0.99):.2f}",
                f"{relative_time:.3f}",
            ]
        )
    print_table(
        ["Cells with max_steps", "Mean ms per report", "99th percentile", "All calls relative to GPSampler"],
        rows,
    )

    rows = [
        [name, *_profile_custom_space(load_task(arguments.table_directory, name))]
        for name in CUSTOM_SPACE_TASK_NAMES
    ]
    print_table(["Custom space", "ms per job", "Fraction in graph()", "In its other methods"], rows)
