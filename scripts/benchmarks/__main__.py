"""The command line of `scripts/benchmark`, which has one subcommand for each benchmark module."""

import argparse
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.common import parse_positive_integer
from benchmarks.curves import METHODS as CURVE_METHODS
from benchmarks.real import METHODS as REAL_METHODS
from benchmarks.tasks import NAS_BENCH_TASKS, OTHER_TASKS, TASK_LOADERS

DATASET_HELP = "any value of --dataset that divnas search accepts"


def build_parser() -> argparse.ArgumentParser:
    """Return the parser. It stores the name of the benchmark's module as `module`."""
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark", description="docs/benchmarks.md describes the method of each benchmark."
    )
    commands = parser.add_subparsers(dest="module", required=True, metavar="BENCHMARK")
    _add_tabular_commands(commands)
    _add_optimizer_commands(commands)
    _add_timing_commands(commands)
    _add_image_commands(commands)
    return parser


def _add_command(
    commands: argparse._SubParsersAction,
    name: str,
    summary: str,
    *,
    seed_count: int | None = None,
    needs_tables: bool = False,
) -> argparse.ArgumentParser:
    """Add the subcommand `name`. With `seed_count`, it takes `--seeds` with that default."""
    command = commands.add_parser(name, help=summary, description=summary)
    if needs_tables:
        command.add_argument(
            "table_directory", type=Path, metavar="DATA", help="the directory of the tabular benchmarks"
        )
    if seed_count:
        command.add_argument("--seeds", type=parse_positive_integer, default=seed_count)
        command.add_argument(
            "--first-seed", type=int, default=10_000, help="the defaults were tuned on seeds below 10,000"
        )
    return command


def _add_tabular_commands(commands: argparse._SubParsersAction) -> None:
    """Add the benchmarks that look results up in tables."""
    regret = _add_command(
        commands,
        "regret",
        "regret against cost on tabular benchmarks, compared with baseline optimizers",
        seed_count=32,
        needs_tables=True,
    )
    regret.add_argument("--tables", nargs="+", choices=TASK_LOADERS, default=[*NAS_BENCH_TASKS, *OTHER_TASKS])
    regret.add_argument(
        "--recorded", nargs="+", type=Path, default=[], metavar="FILE", help="recorded curves of baselines"
    )
    regret.add_argument("--methods", nargs="+", metavar="NAME", help="default: every variant and baseline")
    regret.add_argument(
        "--slow-seeds",
        type=parse_positive_integer,
        default=8,
        help="the seed count for Optuna's GP sampler and the LSTM predictor",
    )
    regret.add_argument(
        "--out", type=Path, default=Path("runs/regret"), help="the directory for regret.json and regret.png"
    )
    curves = _add_command(
        commands,
        "curves",
        "regret against cost on learning curves, compared with recorded baseline optimizers",
        seed_count=24,
        needs_tables=True,
    )
    curves.add_argument("--recorded", type=Path, required=True, metavar="FILE", help="the baselines' curves")
    curves.add_argument("--methods", nargs="+", choices=CURVE_METHODS, default=CURVE_METHODS)
    _add_command(
        commands,
        "workers",
        "many workers, simulated with tabulated training times",
        seed_count=32,
        needs_tables=True,
    )
    _add_command(
        commands,
        "deadline",
        "a simulated deadline, compared with the best budget for the same time",
        seed_count=24,
        needs_tables=True,
    )
    _add_command(
        commands,
        "time_budget",
        "time_budget_s on Ray, compared with the best simulated budget",
        seed_count=6,
        needs_tables=True,
    )
    fronts = _add_command(
        commands,
        "fronts",
        "accuracy against latency, compared with NSGA-II and TPE",
        seed_count=12,
        needs_tables=True,
    )
    fronts.add_argument("--devices", nargs="+", default=["raspi4", "edgegpu", "pixel3", "fpga"])
    _add_command(commands, "signals", "which short-training metric best ranks the cells of the PNAS table")


def _add_optimizer_commands(commands: argparse._SubParsersAction) -> None:
    """Add the comparisons with Optuna's samplers on test functions and small models."""
    for name, summary, seed_count in [
        ("functions", "trials needed to match TPE on standard test functions", 16),
        ("sampler", "the Optuna sampler on conditional and pruned objectives, compared with TPE and GP", 8),
        ("constraints", "the Optuna sampler under constraints, compared with TPE and random search", 16),
        ("pipeline", "a scikit-learn pipeline on Ray, compared with OptunaSearch", 6),
    ]:
        _add_command(commands, name, summary, seed_count=seed_count)
    models = _add_command(
        commands,
        "models",
        "real training in two user-defined model families, compared with TPE",
        seed_count=8,
    )
    models.add_argument("--overhead-only", action="store_true", help="only time the suggestions")


def _add_timing_commands(commands: argparse._SubParsersAction) -> None:
    """Add the benchmarks that time the package itself."""
    _add_command(commands, "distance", "distance_matrix, compared with the paper's pairwise algorithm")
    _add_command(
        commands, "overhead", "the time of ask and tell, compared with Optuna's GP sampler", needs_tables=True
    )
    _add_command(commands, "throughput", "no-op trials per second on Ray, compared with Ray's searchers")
    _add_command(
        commands, "interfaces", "every other command and public function, on a small and a large input"
    )


def _add_image_commands(commands: argparse._SubParsersAction) -> None:
    """Add the benchmarks that train networks on an image dataset."""
    epochs = _add_command(
        commands, "epochs", "a torch trainable on Ray, compared with OptunaSearch and ASHA", seed_count=8
    )
    epochs.add_argument("dataset", help="an .npz file of 32x32 color images in 10 classes")

    real = _add_command(
        commands,
        "real",
        "divnas search, compared with its starting cell alone in the same time",
        seed_count=3,
    )
    real.add_argument("dataset", help=DATASET_HELP)
    real.add_argument("--test")
    real.add_argument("--time", default="10m", help="the time limit of each run")
    real.add_argument("--methods", nargs="+", choices=REAL_METHODS, default=["search", "starting-cell"])

    table = _add_command(commands, "make_table", "tabulate short and full trainings of random PNAS cells")
    table.add_argument("dataset", help=DATASET_HELP)
    table.add_argument("--test")
    table.add_argument("--out", type=Path, default=Path("pnas_table.csv"))
    table.add_argument("--cells", type=parse_positive_integer, default=400)
    table.add_argument(
        "--steps", type=parse_positive_integer, nargs=2, default=[2, 16], metavar=("SHORT", "FULL")
    )
    for option in ("--side", "--images", "--width", "--stride", "--batch-size", "--workers"):
        table.add_argument(option, type=parse_positive_integer)

    training = _add_command(
        commands,
        "training",
        "the time of whole trials, compared with a standard PyTorch loop; uses a GPU if there is one",
        seed_count=5,
    )
    training.add_argument("dataset", help="an .npz file of 32x32 color images, or cifar10")

    learning = _add_command(
        commands,
        "learning",
        "time to accuracy, compared with a standard PyTorch loop; uses a GPU if there is one",
        seed_count=3,
    )
    learning.add_argument("dataset", help=DATASET_HELP)
    learning.add_argument(
        "--epochs", type=parse_positive_integer, default=15, help="the epoch count of the standard loop"
    )


if __name__ == "__main__":
    arguments = build_parser().parse_args()
    try:
        import_module(f"benchmarks.{arguments.module}").main(arguments)
    except (ValueError, OSError) as error:
        sys.exit(f"benchmark: {error}")
