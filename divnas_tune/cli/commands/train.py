"""`divnas train`."""

import argparse
from pathlib import Path

from divnas_tune.cli.formatting import format_model_summary, format_training_status
from divnas_tune.cli.requests import build_train_request
from divnas_tune.cli.signals import set_interrupt_message
from divnas_tune.pipeline.reporting import Reporter, TrainingStatus
from divnas_tune.pipeline.train import run_training


class TrainingReporter(Reporter):
    """Prints a line for each step of a training."""

    def show_message(self, message: str) -> None:
        """Print `message`."""
        print(message, flush=True)

    def on_resumable(self, output_directory: Path) -> None:
        """Make an interrupt print how to resume from `output_directory`."""
        set_interrupt_message(lambda: f"to resume, run the same command with --out {output_directory}")

    def on_training_step(self, status: TrainingStatus) -> None:
        """Print the validation metrics, the throughput and the remaining time in `status`."""
        self.show_message(format_training_status(status))


def run_command(args: argparse.Namespace) -> None:
    """Run the training that `args` describe, and print its summary."""
    outcome = run_training(build_train_request(args), TrainingReporter())
    print(format_model_summary(outcome.result, None if outcome.spec.recipe.balanced else "--balanced"))
