"""Prints the progress of a search."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from divnas_tune.cli.formatting import format_training_status
from divnas_tune.cli.signals import exit_immediately_on_sigterm, set_interrupt_message
from divnas_tune.pipeline.reporting import (
    Reporter,
    SearchStatus,
    TrainingStatus,
    TrialStep,
    TrialSummary,
    format_duration,
)
from divnas_tune.utils.files import MODEL_NAME, format_resume_command

MIN_LOG_INTERVAL_SECONDS = 10
LOG_INTERVAL_FRACTION = 0.02
"""The silence in a log may last this fraction of the elapsed time, so that a long search prints few lines."""
REDRAW_INTERVAL_SECONDS = 0.25


class SearchReporter(Reporter):
    """Prints a line for each finished trial.

    On a terminal, a live status line follows those lines. In a log, each line starts with the status, and a
    running trial's step is printed when no line has appeared for a while. `clock` returns the time in seconds.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._console = Console(highlight=False, markup=False, soft_wrap=True)
        self._status_line = Live(Text("starting"), console=self._console, transient=True, auto_refresh=False)
        self._start_time = clock()
        self._last_print_time = self._start_time
        self._last_redraw_time = 0.0

    def show_message(self, message: str) -> None:
        """Print `message`."""
        print(message, flush=True)

    def on_resumable(self, output_directory: Path) -> None:
        """Make an interrupt print how to resume from `output_directory`, and where its best model is."""

        def build_message() -> str:
            message = f"to resume, run: {format_resume_command(output_directory)}"
            if (output_directory / MODEL_NAME).exists():
                message += f", or export the best model so far from {output_directory / MODEL_NAME}"
            return message

        set_interrupt_message(build_message)

    def guard_ray_session(self) -> AbstractContextManager[object]:
        """Return a context in which SIGTERM ends the process without calling Ray."""
        return exit_immediately_on_sigterm()

    def display_search(self) -> AbstractContextManager[object]:
        """Return a context that shows the live status line."""
        self._last_print_time = self._clock()
        return self._status_line

    def on_trial_step(self, step: TrialStep, get_status: Callable[[], SearchStatus]) -> None:
        """Show the result of `get_status`, in a log with `step`, unless the status was shown recently."""
        now = self._clock()
        if self._console.is_terminal:
            if now - self._last_redraw_time > REDRAW_INTERVAL_SECONDS:
                self._last_redraw_time = now
                self._status_line.update(Text(_format_status(get_status())), refresh=True)
            return
        log_interval = max(MIN_LOG_INTERVAL_SECONDS, LOG_INTERVAL_FRACTION * (now - self._start_time))
        if step.step < step.step_count and now - self._last_print_time >= log_interval:
            self._print_line(f"{_format_status(get_status())} | {_format_step(step)}")

    def on_trial_end(self, trial: TrialSummary, get_status: Callable[[], SearchStatus]) -> None:
        """Print the line of `trial`, in a log after the result of `get_status`."""
        line = _format_trial(trial)
        if not self._console.is_terminal:
            line = f"{_format_status(get_status())} | {line}"
        self._print_line(line)

    def on_training_step(self, status: TrainingStatus) -> None:
        """Print the `status` of the final training."""
        self._print_line(format_training_status(status))

    def _print_line(self, line: str) -> None:
        self._last_print_time = self._clock()
        self._console.print(line)


def _format_rung(trial: TrialSummary | TrialStep) -> str:
    return "full" if trial.is_full else "short"


def _format_step(step: TrialStep) -> str:
    return f"step {step.step}/{step.step_count}  {_format_rung(step):<5}  {step.metric_value:.4f}  {step.cell_string}"


def _format_trial(trial: TrialSummary) -> str:
    outcome = f"failed ({trial.error})" if trial.metric_value is None else f"{trial.metric_value:.4f}"
    metrics = trial.training_metrics
    details = [
        f"{name} {metrics[name]}"
        for name in ("width", "depth", "stride", "resolution", "cut")
        if name in metrics
    ]
    if "latency_ms" in metrics:
        details.append(f"{metrics['latency_ms']:.3g} ms in full")
    if trial.is_stopped:
        details.append("stopped early")
    return (
        f"level {trial.level}/{trial.level_count}  {_format_rung(trial):<5}  {outcome}  "
        f"{trial.cell_string}  {', '.join(details)}"
    ).rstrip()


def _format_status(status: SearchStatus) -> str:
    best = "none yet"
    if status.best_trial is not None:
        best = f"{status.best_trial.metric_value:.4f} ({_format_rung(status.best_trial)})"
    return (
        f"{status.finished_count}/{status.planned_count} trials, "
        f"best {best}, about {format_duration(status.remaining_seconds)} left"
    )
