"""Kills the processes of a private Ray instance, even after its driver has been killed.

When run as a script, this module waits for the end of its standard input, which only the driver holds open, and
then kills the instance. It must therefore import no other module of this package. The functions import psutil
when they are called, so that importing the module adds nothing to a command's start-up time.
"""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psutil import Process

_RAY_PROGRAM_PATTERN = re.compile(r"[/\\]ray[/\\](core|_private|autoscaler|dashboard)[/\\]")


def suspend_processes(processes: Iterable[Process]) -> list[Process]:
    """Suspend `processes` and their descendants, so that none can fork or write, and return all of them."""
    import psutil

    # Each listing of children scans the whole process table, so a generation is suspended before any is listed.
    generation = list(processes)
    for process in generation:
        with suppress(psutil.Error):
            process.suspend()
    children = []
    for process in generation:
        with suppress(psutil.Error):
            children += process.children()
    return generation + suspend_processes(children) if children else generation


def kill_processes(processes: Iterable[Process]) -> None:
    """Kill each of `processes` that is still running."""
    import psutil

    for process in processes:
        with suppress(psutil.Error):
            process.kill()


def kill_ray_processes(scratch_directory: str) -> None:
    """Kill the processes of the Ray instance that keeps its files in `scratch_directory`, and their descendants."""
    import psutil

    prefix = os.path.join(scratch_directory, "ray", "")
    ray_processes = (process for process in psutil.process_iter() if _belongs_to_ray(process, prefix))
    kill_processes(suspend_processes(ray_processes))


def _belongs_to_ray(process: Process, prefix: str) -> bool:
    """Return whether `process` runs Ray's code, with a path below `prefix` as an argument or as an open file."""
    import psutil

    try:
        arguments = process.cmdline()
        # Agents and workers overwrite their arguments with a process title.
        if arguments and arguments[0].startswith("ray::"):
            real_prefix = os.path.join(os.path.realpath(prefix), "")
            return any(file.path.startswith(real_prefix) for file in process.open_files())
    except psutil.Error:
        return False
    is_ray_program = any(_RAY_PROGRAM_PATTERN.search(argument) for argument in arguments[:3])
    return is_ray_program and any(prefix in argument for argument in arguments)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    import psutil  # noqa: F401  # Import it before the wait, so that the kill follows the driver's exit at once.

    sys.stdin.buffer.read()
    kill_ray_processes(sys.argv[1])
