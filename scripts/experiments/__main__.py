"""The command line of `scripts/reproduce`, which runs one experiment and writes its figure and its numbers."""

import argparse
import io
import json
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
from benchmarks.common import parse_positive_integer, print_table
from benchmarks.tasks import OTHER_TASKS, TASK_LOADERS

from divnas_tune.core.sampling.selection import check_delta
from divnas_tune.core.surrogates.predictors import PREDICTOR_NAMES
from divnas_tune.utils.files import write_atomically, write_json
from experiments.evaluators import Evaluator, TableEvaluator, TrainingEvaluator
from experiments.reporting import Report
from experiments.scales import SCALES, ExperimentScale

EXPERIMENTS = {
    "correlation": "the rank correlation of short and full results, by the steps of the short training",
    "hits": "how often the k cells selected by short result include the best cell, by k and by steps",
    "search": "Divs-PNAS against PNAS: histograms and t-tests",
    "blocks": "a full training of the best cell of each size",
    "mobile": "the best cell in the mobile network, on larger images",
    "sweep": "the gain in accuracy as a function of δ",
}
RANDOM_CELL_EXPERIMENTS = ("correlation", "hits")
"""The experiments that train random cells. The others run searches."""
MIN_CELL_COUNT = 3
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. It stores the name of the experiment's module as `experiment`."""
    parser = argparse.ArgumentParser(
        prog="scripts/reproduce",
        description="The paper's experiments; see docs/paper.md. To resume an interrupted run, repeat the command.",
    )
    commands = parser.add_subparsers(dest="experiment", required=True, metavar="EXPERIMENT")
    for name, summary in EXPERIMENTS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        _add_source_options(command, name)
        _add_experiment_options(command, name)
        command.add_argument(
            "--workers",
            type=parse_positive_integer,
            metavar="N",
            help="default: one for each GPU, or without a GPU one for each core",
        )
        command.add_argument(
            "--out",
            type=Path,
            metavar="DIR",
            help="default: runs/paper/SOURCE-SCALE, which all experiments share",
        )
    return parser


def _add_source_options(command: argparse.ArgumentParser, experiment: str) -> None:
    sources = command.add_mutually_exclusive_group(required=True)
    sources.add_argument(
        "--dataset", help="train PNAS cells on this dataset; takes the same values as divnas search"
    )
    if experiment == "mobile":
        command.add_argument("--target", help="the larger images (default: those of --dataset, enlarged)")
        command.add_argument("--target-test", help="the test images of --target")
    else:
        sources.add_argument(
            "--table",
            choices=[name for name in TASK_LOADERS if name not in OTHER_TASKS],
            help="look the results up in this tabular benchmark",
        )
        command.add_argument("--tables", type=Path, metavar="DIR", help="the directory that contains --table")
    command.add_argument("--test", help="the test images of --dataset")


def _add_experiment_options(command: argparse.ArgumentParser, experiment: str) -> None:
    command.add_argument("--scale", choices=SCALES, help="default: small with --dataset, paper with --table")
    command.add_argument(
        "--repeats", type=parse_positive_integer, metavar="N", help="default: set by --scale"
    )
    if experiment in RANDOM_CELL_EXPERIMENTS:
        command.add_argument(
            "--cells", type=parse_positive_integer, metavar="N", help="random cells in each repeat"
        )
    else:
        command.add_argument(
            "--beam", type=parse_positive_integer, metavar="K", help="cells trained at each level"
        )
        command.add_argument(
            "--predictor", choices=PREDICTOR_NAMES, default="lstm", help="default: lstm, as in the paper"
        )
    if experiment != "correlation":
        command.add_argument(
            "--delta", type=_parse_delta, help="default: the 10th percentile of the space's distances"
        )
    if experiment == "sweep":
        command.add_argument(
            "--deltas", type=_parse_delta, nargs="+", help="default: 0.5 to 1.5 times --delta"
        )


def _parse_delta(argument: str) -> float:
    try:
        return check_delta(float(argument))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a distance such as 1.1, got {argument!r}") from None


def _resolve_scale(arguments: argparse.Namespace) -> ExperimentScale:
    """Return the scale that `--scale` names, with the overrides of `--cells` and `--beam`."""
    scale = SCALES[arguments.scale]
    if cell_count := getattr(arguments, "cells", None):
        if cell_count < MIN_CELL_COUNT:
            raise ValueError(f"--cells must be {MIN_CELL_COUNT} or more, got {cell_count}")
        scale = replace(scale, cell_count=cell_count)
    if beam_width := getattr(arguments, "beam", None):
        scale = replace(scale, beam_width=beam_width, final_beam_width=beam_width)
    return scale


def _create_evaluator(arguments: argparse.Namespace) -> Evaluator:
    """Return the evaluator that `arguments` selects, and fill in their defaults for `scale` and `workers`."""
    if arguments.scale is None:
        arguments.scale = "small" if arguments.dataset else "paper"
    scale = _resolve_scale(arguments)
    output_directory = arguments.out
    if output_directory is None:
        source_name = Path(arguments.dataset or arguments.table).stem
        output_directory = Path("runs", "paper", f"{source_name}-{arguments.scale}")
    elif output_directory.is_file():
        raise ValueError(f"{output_directory} is a file; --out must be a directory")
    if arguments.dataset is None:
        if arguments.tables is None:
            raise ValueError("--table needs --tables, the directory that contains it; see docs/benchmarks.md")
        return TableEvaluator(scale, output_directory, arguments.tables, arguments.table)

    import torch

    if arguments.workers is None and torch.cuda.device_count() > 0:
        arguments.workers = torch.cuda.device_count()
    return TrainingEvaluator(scale, output_directory, arguments.dataset, arguments.test)


def _convert_to_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return str(value)


def _write_report(
    report: Report, evaluator: Evaluator, source_key: dict[str, object], arguments: argparse.Namespace
) -> None:
    """Write EXPERIMENT.json and EXPERIMENT.png to the output directory of `evaluator`."""
    content = {
        "arguments": vars(arguments),
        "scale": evaluator.scale.serialize(),
        "source": source_key,
        "table": [dict(zip(report.header, row, strict=True)) for row in report.rows],
        "numbers": report.raw_results,
    }
    json_content = json.loads(json.dumps(content, default=_convert_to_json))
    write_json(evaluator.output_directory / f"{arguments.experiment}.json", json_content)
    image_buffer = io.BytesIO()
    report.figure.savefig(image_buffer, format="png", dpi=110)
    write_atomically(evaluator.output_directory / f"{arguments.experiment}.png", image_buffer.getvalue())


def main(command_line: list[str] | None = None) -> None:
    """Run the experiment that `command_line` selects, by default from `sys.argv`."""
    arguments = build_parser().parse_args(command_line)
    evaluator = _create_evaluator(arguments)
    source_key = (
        evaluator.compute_source_key()
    )  # This loads the data, so bad input fails before a worker starts.
    evaluator.output_directory.mkdir(parents=True, exist_ok=True)
    report = import_module(f"experiments.{arguments.experiment}").run_experiment(evaluator, arguments)
    _write_report(report, evaluator, source_key, arguments)
    print_table(report.header, report.rows)
    print("± is a 95% t-interval across repeats. Any p is one-sided: it tests for a gain, not for a loss.")
    print(f"Wrote {evaluator.output_directory / arguments.experiment}.json and .png")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("reproduce: interrupted; to resume, repeat the command", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)
    except (ValueError, OSError) as error:
        print(f"reproduce: {error}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
