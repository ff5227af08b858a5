"""`divnas search`."""

import argparse
import shlex
import time

from divnas_tune.cli.formatting import format_search_summary
from divnas_tune.cli.progress import SearchReporter
from divnas_tune.cli.requests import build_search_request
from divnas_tune.pipeline.reporting import format_duration
from divnas_tune.pipeline.search import run_search
from divnas_tune.training import Dataset

RECOMMENDED_BACKBONE = "timm/resnet18.a1_in1k"
MAX_IMAGES_FOR_ADVICE = 20_000


class _AdvisingReporter(SearchReporter):
    """Also recommends a backbone, if the data set of the command line `args` may be a small set of photos."""

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self._args = args
        self.advice = ""

    def on_dataset_loaded(self, dataset: Dataset) -> None:
        """Describe `dataset`, and print any advice."""
        super().on_dataset_loaded(dataset)
        is_from_scratch = not dataset.backbone and self._args.recipe != "paper"
        if is_from_scratch and dataset.may_be_photos and len(dataset.train) <= MAX_IMAGES_FOR_ADVICE:
            self.advice = format_backbone_advice(self._args.arguments)
            self.show_message(self.advice)


def format_backbone_advice(arguments: list[str]) -> str:
    """Return advice with the command line `arguments` on a backbone, less the options that would not apply to it."""
    parser = argparse.ArgumentParser(add_help=False)
    for option in ("--out", "--width", "--depth", "--stride"):
        parser.add_argument(option, nargs="+")
    command = ["divnas", *parser.parse_known_args(arguments)[1], "--backbone", RECOMMENDED_BACKBONE]
    return (
        "If these are photos, a pretrained backbone (a 47 MB download) is likely to be far more accurate, "
        f"though slower:\n  {shlex.join(command)}"
    )


def run_command(args: argparse.Namespace) -> None:
    """Run the search that `args` describe, and print its summary."""
    reporter = _AdvisingReporter(args)
    outcome = run_search(build_search_request(args), reporter)
    print(f"\nFinished in {format_duration(time.time() - args.started_at)}.")
    print(format_search_summary(outcome.output_directory, outcome.result))
    if reporter.advice:
        print(reporter.advice)
