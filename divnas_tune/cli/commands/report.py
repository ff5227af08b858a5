"""`divnas report`."""

import argparse
from pathlib import Path

from divnas_tune.cli.parsing import parse_optional_path
from divnas_tune.pipeline.report import write_report_page


def run_command(args: argparse.Namespace) -> None:
    """Write the report of the search that `args` name, and print its path."""
    report_path = write_report_page(Path(args.search).expanduser(), parse_optional_path(args.out))
    print(f"Wrote {report_path}")
