"""Commands that are terminated by a signal, and the processes and files that remain."""

import os
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from divnas_tune.utils.temporary_directory import MARKER_NAME, create_scratch_directory
from tests.helpers import start_command, wait_until

RAY_DRIVER_SCRIPT = """
import ray, divnas_tune

with divnas_tune.local_ray(num_cpus=1):
    print(ray.get(ray.remote(lambda: 1).remote()), flush=True)
    input()
"""
NATIVE_CALL_SCRIPT = """
import hashlib, sys
from divnas_tune.cli import signals
from divnas_tune.utils.temporary_directory import create_scratch_directory

signals.GRACE_PERIOD_SECONDS = 0.1
with signals.handle_interrupts(), create_scratch_directory(sys.argv[1]):
    signals.set_interrupt_message(lambda: "resume it")
    print(flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
"""
LATE_ERROR_SCRIPT = """
import os, sys, time
from divnas_tune.cli import signals

try:
    with signals.handle_interrupts():
        try:
            os.write(2, b"before\\n")
            print(flush=True)
            time.sleep(60)
        finally:
            time.sleep(1)
            os.write(2, b"Failed to push error to driver\\n")
except KeyboardInterrupt:
    sys.exit(signals.EXIT_INTERRUPTED)
"""
SCRATCH_OWNER_SCRIPT = """
import sys
from divnas_tune.utils.temporary_directory import create_scratch_directory

with create_scratch_directory(sys.argv[1]) as directory:
    print(directory, flush=True)
    input()
"""


def start_script(script, *arguments, **variables):
    """Start `script` with `arguments`, extra environment `variables`, and pipes for its three standard streams."""
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, **variables},
    )


def terminate_process(process, *, include_descendants=False):
    """Send SIGTERM to `process`, or as Slurm does to its descendants too, and return its standard error."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    if include_descendants:
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.terminate()
    exit_status = process.wait(50)
    wait_until(lambda: not any(map(is_alive, descendants)), timeout=30)
    errors = process.stderr.read()
    assert exit_status == 130, errors
    return errors


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def temporary_root():
    with create_scratch_directory("/tmp") as directory:  # Ray's sockets need a shorter path than pytest's.
        yield directory


def test_sigterm_to_all_processes_ends_a_search_with_one_line(tmp_path, temporary_root):
    arguments = ["search", "--out", tmp_path, "--cpus-per-trial", 1]
    with start_command(*arguments, RAY_TMPDIR=str(temporary_root)) as process:
        wait_until((tmp_path / "search.jsonl").exists)
        errors = terminate_process(process, include_descendants=True)
    assert errors.startswith(f"divnas: interrupted; to resume, run: divnas resume {tmp_path}")
    assert errors.count("\n") == 1
    assert not list(temporary_root.glob("dn*"))


def test_sigterm_during_ray_startup_leaves_no_files(tmp_path, temporary_root):
    with start_command("search", "--out", tmp_path, RAY_TMPDIR=str(temporary_root)) as process:
        wait_until(lambda: list(temporary_root.glob("dn*/ray/session_latest/sockets/raylet")))
        assert terminate_process(process).startswith("divnas: interrupted")
    assert not list(temporary_root.glob("dn*"))


def test_no_ray_process_outlives_a_killed_driver(temporary_root):
    with start_script(RAY_DRIVER_SCRIPT, RAY_TMPDIR=str(temporary_root)) as driver:
        driver.stdout.readline()
        descendants = psutil.Process(driver.pid).children(recursive=True)
        wait_until(lambda: any(is_alive(child) and "Agent" in child.cmdline()[0] for child in descendants))
        driver.kill()
        wait_until(lambda: not any(map(is_alive, descendants)), timeout=10)
    assert len(descendants) > 3


def test_sigterm_ends_a_command_that_is_blocked_in_native_code(tmp_path):
    with start_script(NATIVE_CALL_SCRIPT, tmp_path) as process:
        process.stdout.readline()
        monitor = psutil.Process(process.pid)
        initial_cpu_seconds = monitor.cpu_times().user
        wait_until(lambda: monitor.cpu_times().user > initial_cpu_seconds + 0.05)
        assert terminate_process(process) == "divnas: interrupted; resume it\n"
    assert not list(tmp_path.iterdir())


def test_stderr_is_suppressed_only_after_sigterm():
    with start_script(LATE_ERROR_SCRIPT) as process:
        process.stdout.readline()
        assert terminate_process(process) == "before\ndivnas: interrupted\n"


@pytest.mark.slow
def test_sigterm_ends_the_workers_of_a_training(tmp_path, temporary_root):
    command = f"train id(0)+max(1) --dataset digits --steps 9999 --workers 2 --device cpu --out {tmp_path}"
    with start_command(*command.split(), TMPDIR=str(temporary_root)) as process:
        # The third child is the resource tracker of multiprocessing.
        wait_until(lambda: len(psutil.Process(process.pid).children()) == 3)
        assert "run the same command" in terminate_process(process)
    assert not list(temporary_root.glob("dn*"))


def test_next_run_removes_only_the_scratch_directory_of_a_killed_run(tmp_path):
    for name in ("dn-results", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere" / MARKER_NAME).touch()
    (tmp_path / "dn-link").symlink_to(tmp_path / "elsewhere")
    unrelated_paths = set(tmp_path.rglob("*"))
    with start_script(SCRATCH_OWNER_SCRIPT, tmp_path) as process:
        process_directory = tmp_path / process.stdout.readline().strip()
        with (
            create_scratch_directory(str(tmp_path)) as outer_directory,
            create_scratch_directory(str(tmp_path)),
        ):
            assert process_directory.exists()
            assert outer_directory.exists()
        process.kill()
        process.wait()
    assert process_directory.exists()
    with create_scratch_directory(str(tmp_path)):
        assert not process_directory.exists()
    assert set(tmp_path.rglob("*")) == unrelated_paths
