"""Defines the subcommands and options of `divnas`. It imports only the standard library, so --help is fast."""

import argparse
from typing import NoReturn

from divnas_tune.cli.parsing import (
    FlattenAction,
    normalize_choice,
    parse_delta,
    parse_duration,
    parse_integers,
)
from divnas_tune.utils.validation import LAYOUTS

SEARCHABLE_SPACES = ("pnas", "nb201")
CELL_HELP = "a cell string, pnasnet5, plain, or a search's output directory for its best cell"
BACKBONE_HELP = "a pretrained timm model: a name to download, such as timm/resnet18.a1_in1k, or a local path"
RESOLUTION_HELP = "the shorter side of an image in the model (default: fitted to the time)"
TIME_HELP = "the duration of the whole command, such as 90s, 10m or 2h"


class _ArgumentParser(argparse.ArgumentParser):
    """A parser that reports an error in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        """Print `message`, and exit with status 2."""
        self.exit(2, f"divnas: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `divnas`. The parsed `command` names a module of `divnas_tune.cli.commands`."""
    parser = _ArgumentParser(prog="divnas", description="Diverse progressive architecture search.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=summary)

    _add_search_arguments(add_command("search", "search for a cell and train the best in full"))
    _add_resume_arguments(add_command("resume", "resume an interrupted search, or extend a finished one"))
    _add_train_arguments(
        add_command("train", "train one cell in full; run it again to resume after an interruption")
    )
    _add_report_arguments(add_command("report", "write one HTML page about a search, finished or not"))
    _add_export_arguments(add_command("export", "write a model as ONNX and as a torch.export program"))
    _add_distance_arguments(
        add_command("distance", "compare cells, or without cells, show a space's distances for choosing δ")
    )
    return parser


def _add_dataset_arguments(parser: argparse.ArgumentParser, default_dataset: str | None) -> None:
    group = parser.add_argument_group("data")
    group.add_argument(
        "--dataset",
        default=default_dataset,
        help="digits, cluttered-digits, cifar10, cifar100, fashion-mnist, an .npz file, "
        "or a directory of class directories",
    )
    group.add_argument(
        "--labels",
        metavar="FILE",
        help="a CSV file of a directory's images and their classes (default: such a file beside the images)",
    )
    group.add_argument(
        "--label-column", metavar="NAME", help="the class column of that file, if its header is ambiguous"
    )
    group.add_argument("--test", help="the test images (default: the data set's test split, or a fifth)")
    group.add_argument(
        "--val", help="the validation images (default: the data set's validation split, or a tenth)"
    )
    group.add_argument(
        "--layout",
        choices=LAYOUTS,
        type=str.lower,
        help="for ambiguous input: that every subdirectory is a class, or an array's channel axis",
    )
    group.add_argument(
        "--data-root",
        metavar="DIR",
        help="the cache directory for downloads and decoded images (default: ~/.cache/divnas-tune)",
    )
    group.add_argument(
        "--image-size",
        type=parse_integers,
        metavar="H[,W]",
        help="the size to which a directory's images are resized",
    )
    group.add_argument(
        "--flip",
        action=argparse.BooleanOptionalAction,
        help="flip training images horizontally at random (default: if the images show that it is safe)",
    )


def _add_resource_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("resources")
    group.add_argument(
        "--address",
        help="connect to this Ray cluster; the output directory must be on storage that all nodes share",
    )
    group.add_argument(
        "--cpus-per-trial", type=int, metavar="N", help="default: 1, or more if memory or GPUs are the limit"
    )
    group.add_argument(
        "--gpus-per-trial",
        type=float,
        metavar="FRACTION",
        help="default: 0.25, or as much as the largest network needs",
    )


def _add_search_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="the output directory (default: a new one under runs/)")
    _add_dataset_arguments(parser, "digits")
    group = parser.add_argument_group("search")
    group.add_argument(
        "--time",
        type=parse_duration,
        help=f"{TIME_HELP} (default without other limits: 10m, or 100s for tiny images)",
    )
    group.add_argument(
        "--backbone", metavar="MODEL", help=f"search cells on the feature maps of {BACKBONE_HELP}"
    )
    group.add_argument(
        "--metric",
        choices=("accuracy", "balanced-accuracy", "loss"),
        type=normalize_choice,
        default="accuracy",
        help="the validation metric for the search and for selecting the best model",
    )
    group.add_argument(
        "--trade-off",
        choices=("latency", "params", "multiply-adds"),
        type=normalize_choice,
        help="a second objective to minimize; the result is the Pareto front of models",
    )
    group.add_argument(
        "--recipe",
        choices=("fast", "paper"),
        type=str.lower,
        help="default: fast, or paper for CIFAR on GPUs",
    )
    group.add_argument("--space", choices=SEARCHABLE_SPACES, type=str.lower, default="pnas")
    group.add_argument(
        "--max-blocks",
        type=int,
        metavar="N",
        help="the maximum number of blocks in a PNAS cell (default: 5, or fewer if the time allows few trials)",
    )
    group.add_argument(
        "--steps",
        type=parse_integers,
        nargs="+",
        action=FlattenAction,
        metavar="SHORT,FULL",
        help="epochs at each rung",
    )
    group.add_argument(
        "--trials", type=int, metavar="N", help="the total number of trainings, short and full"
    )
    group.add_argument("--budget", type=float, metavar="FULLS", help="the compute budget, in full trainings")
    group.add_argument("--promotions", type=int, metavar="M", help="how many cells to train in full")
    group.add_argument(
        "--delta",
        type=parse_delta,
        default="auto",
        help="minimum distance between promoted cells (default: auto)",
    )
    group.add_argument("--predictor", choices=("gp", "lstm", "mlp"), type=str.lower, default="gp")
    group.add_argument(
        "--beam", type=int, metavar="K", help="use the paper's beam search, with K cells per level"
    )
    group.add_argument(
        "--max-params", type=float, metavar="N", help="the limit for the fully trained network"
    )
    group.add_argument(
        "--max-multiply-adds",
        type=float,
        metavar="N",
        help="the limit for the fully trained network, per image",
    )
    group.add_argument(
        "--max-latency-ms",
        type=float,
        metavar="X",
        help="the limit for that network as ONNX, for one image on one thread",
    )
    group.add_argument("--seed", type=int, default=0)
    group = parser.add_argument_group(
        "training (one value, or one for short and one for full trainings; --width fixes the macro-architecture)"
    )
    for name, description in [
        ("width", "channels of the first cell"),
        ("depth", "the number of cells"),
        ("stride", "the stem's downsampling factor"),
        ("cut", "the index of the backbone's feature map that the cells read"),
        ("batch-size", "images per batch"),
    ]:
        group.add_argument(
            f"--{name}",
            type=parse_integers,
            nargs="+",
            action=FlattenAction,
            metavar="N[,N]",
            help=description,
        )
    group.add_argument("--resolution", type=int, metavar="N", help=RESOLUTION_HELP)
    _add_resource_arguments(parser)


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cell", help=CELL_HELP)
    parser.add_argument("--out", metavar="DIR", help="the output directory (default: a new one under runs/)")
    _add_dataset_arguments(parser, None)
    group = parser.add_argument_group("training")
    group.add_argument(
        "--recipe",
        choices=("fast", "proxy", "cifar", "mobile"),
        type=str.lower,
        help="default: fast, or cifar for CIFAR on a GPU",
    )
    group.add_argument("--backbone", metavar="MODEL", help=f"train the cell on top of {BACKBONE_HELP}")
    group.add_argument("--resolution", type=int, metavar="N", help=RESOLUTION_HELP)
    group.add_argument("--steps", type=int, help="epochs (default: the recipe's)")
    group.add_argument("--time", type=parse_duration, help=f"{TIME_HELP}, instead of --steps")
    group.add_argument(
        "--balanced", action=argparse.BooleanOptionalAction, help="sample every class equally often"
    )
    for name in ("width", "depth", "stride", "cut", "batch-size"):
        group.add_argument(f"--{name}", type=int, metavar="N")
    for name in (
        "learning-rate",
        "weight-decay",
        "drop-path",
        "label-smoothing",
        "shift",
        "crop",
        "colour-jitter",
        "erase",
        "mixup",
        "backbone-learning-rate",
    ):
        group.add_argument(f"--{name}", type=float, metavar="X")
    group.add_argument("--seed", type=int, default=0)
    group.add_argument(
        "--device", type=str.lower, help="cpu, cuda or cuda:N (default: a GPU if torch has one)"
    )
    group.add_argument(
        "--workers",
        type=int,
        default=1,
        metavar="N",
        help="data-parallel processes, with one GPU each if there are GPUs",
    )


def _add_resume_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="DIR")
    parser.add_argument("--time", type=parse_duration, help=TIME_HELP)
    parser.add_argument(
        "--trials", type=int, metavar="N", help="the number of additional trainings, short and full"
    )
    _add_resource_arguments(parser)


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("search", metavar="DIR", help="the directory of a search or of a Tune experiment")
    parser.add_argument("--out", metavar="FILE", help="default: DIR/report.html")


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the output directory of search or train, or a model file")
    parser.add_argument(
        "--member",
        type=int,
        metavar="N",
        help="a model of the search's Pareto front (default: the best model)",
    )
    parser.add_argument("--out", metavar="DIR", help="default: beside the model")
    parser.add_argument("--format", choices=("onnx", "pt2"), type=str.lower, help="default: both")


def _add_distance_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cells", nargs="*", metavar="CELL", help=CELL_HELP)
    parser.add_argument(
        "--space",
        choices=(*SEARCHABLE_SPACES, "nb101"),
        type=str.lower,
        help="default: that of the cells, or pnas",
    )
    parser.add_argument(
        "--max-blocks", type=int, metavar="N", help="the maximum number of blocks in a PNAS cell (default: 5)"
    )
