"""`divnas resume`."""

import argparse
import time

from divnas_tune.cli.formatting import format_search_summary
from divnas_tune.cli.progress import SearchReporter
from divnas_tune.cli.requests import build_resume_request
from divnas_tune.pipeline.reporting import format_duration
from divnas_tune.pipeline.search import resume_search


def run_command(args: argparse.Namespace) -> None:
    """Resume or extend the search that `args` name, and print its summary."""
    outcome = resume_search(build_resume_request(args), SearchReporter())
    if outcome.has_run_trials:
        message = f"Finished in {format_duration(time.time() - args.started_at)}."
        if outcome.keeps_previous_best:
            message += " No new model beat the previous best model."
        print(f"\n{message}")
    print(format_search_summary(outcome.output_directory, outcome.result))
