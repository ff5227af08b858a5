"""Ends a command on Ctrl-C, and in the same way on SIGTERM, which Slurm, Kubernetes and `timeout` send."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

from divnas_tune.utils.environment import override_environment
from divnas_tune.utils.processes import kill_processes, suspend_processes
from divnas_tune.utils.temporary_directory import remove_scratch_directories

EXIT_INTERRUPTED = 130
STDERR_DESCRIPTOR = 2
GRACE_PERIOD_SECONDS = 10
"""How long the main thread may take to unwind after SIGTERM. Slurm and Kubernetes send SIGKILL after 30 seconds."""
SHOW_CURSOR_SEQUENCE = "\x1b[?25h"

_build_interrupt_message: Callable[[], str] | None = None
_should_exit_immediately = threading.Event()


def set_interrupt_message(build_message: Callable[[], str] | None) -> None:
    """Make an interrupt from now on print the result of `build_message`, or no advice if that is None."""
    global _build_interrupt_message
    _build_interrupt_message = build_message


@contextmanager
def handle_interrupts() -> Iterator[None]:
    """On SIGINT or SIGTERM in the block, print the interrupt message and raise `KeyboardInterrupt`."""
    previous_handler = signal.getsignal(signal.SIGTERM)
    set_interrupt_message(None)
    signal.signal(signal.SIGTERM, _handle_sigterm)
    try:
        # Ray's failure signal handler would answer SIGTERM with a C++ stack trace.
        with override_environment({"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}), _run_watchdog():
            yield
    except (KeyboardInterrupt, SystemExit) as interrupt:
        # While Ray starts, its handler turns SIGTERM into SystemExit(SIGTERM).
        if isinstance(interrupt, SystemExit) and interrupt.code != signal.SIGTERM:
            raise
        _print_interrupt_message()
        remove_scratch_directories()
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def exit_immediately_on_sigterm() -> Iterator[None]:
    """Make SIGTERM exit without unwinding the stack, for a block that uses Ray and whose files survive a kill.

    The signal may have ended Ray's processes too, and a call to them then blocks for a minute or exits silently.
    This context works only inside `handle_interrupts`.
    """
    signal.signal(signal.SIGTERM, _handle_sigterm)  # `ray.init` has replaced the handler.
    _should_exit_immediately.set()
    try:
        yield
    finally:
        _should_exit_immediately.clear()


def exit_abruptly() -> NoReturn:
    """Remove the scratch directories, print the interrupt message, kill all descendants and end the process.

    It runs no `finally` clause and no exit handler, so any thread may call it while the main thread is blocked.
    """
    with _suppress_stderr():
        import psutil  # Importing it only here keeps --help fast.

        # Suspended processes write no more files, and Ray does not report them as dead.
        descendants = suspend_processes(psutil.Process().children())
        remove_scratch_directories()
    with suppress(OSError):  # The reader of the output may have exited too.
        print(SHOW_CURSOR_SEQUENCE if sys.stdout.isatty() else "", end="", flush=True)
    try:
        _print_interrupt_message()
    finally:
        kill_processes(descendants)
        os._exit(EXIT_INTERRUPTED)


def _handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
    if _should_exit_immediately.is_set():
        time.sleep(GRACE_PERIOD_SECONDS)  # The watchdog ends the process in the meantime.
    # `timeout` sends the signal twice, and the second must not abort the cleanup.
    if not isinstance(sys.exception(), KeyboardInterrupt):
        raise KeyboardInterrupt


@contextmanager
def _run_watchdog() -> Iterator[None]:
    """Watch for SIGTERM in a thread, because Python runs no signal handler while a native call blocks."""
    reader, writer = socket.socketpair()
    block_exited = threading.Event()
    watchdog = threading.Thread(target=_watch_for_sigterm, args=(reader, block_exited), daemon=True)
    writer.setblocking(False)
    previous_descriptor = signal.set_wakeup_fd(writer.fileno())
    watchdog.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        with writer:
            writer.shutdown(
                socket.SHUT_WR
            )  # Closing sends no end of file while a forked child holds the socket.
        block_exited.set()
        watchdog.join()


def _watch_for_sigterm(reader: socket.socket, block_exited: threading.Event) -> None:
    """Read signal numbers from `reader`. After SIGTERM, exit unless `block_exited` is set within the grace period."""
    with reader:
        while (signal_byte := reader.recv(1)) and signal_byte[0] != signal.SIGTERM:
            pass
        if not signal_byte:
            return
        if not _should_exit_immediately.is_set():
            with _suppress_stderr():
                if block_exited.wait(GRACE_PERIOD_SECONDS):
                    return
        exit_abruptly()


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Discard file descriptor 2, where Ray's C++ code reports each process that the same signal has ended."""
    with open(os.dup(STDERR_DESCRIPTOR), "wb") as original_stderr, open(os.devnull, "wb") as null_device:
        os.dup2(null_device.fileno(), STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(original_stderr.fileno(), STDERR_DESCRIPTOR)


def _print_interrupt_message() -> None:
    message = "divnas: interrupted"
    if _build_interrupt_message is not None:
        message += f"; {_build_interrupt_message()}"
    print(message, file=sys.stderr, flush=True)
