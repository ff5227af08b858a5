"""Compares `divnas search` with its controls on real images, with equal time limits and paired seeds."""

import json
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks.common import format_mean_and_error, get_seeds, print_table
from divnas_tune.utils.files import RESULT_NAME

METHODS = {
    "search": ["divnas_tune", "search"],
    "starting-cell": ["divnas_tune", "train", "conv3(1)+id(1)"],
    "random": ["benchmarks.random_choice", "search"],
    "backbone": ["divnas_tune", "search", "--backbone", "timm/resnet18.a1_in1k"],
}
"""The arguments of `python -m` for each method."""


def _run_method(name: str, options: list[str], seed: int) -> dict[str, Any]:
    """Run the method `name` with `options` and `seed`, and return its `result.json`."""
    with tempfile.TemporaryDirectory() as output_directory:
        command = [
            sys.executable,
            "-m",
            *METHODS[name],
            *options,
            "--seed",
            str(seed),
            "--out",
            output_directory,
        ]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        result = json.loads((Path(output_directory) / RESULT_NAME).read_bytes())
    best_entry = result["best"]
    print(
        f"{name}, seed {seed}: {best_entry['test_accuracy']:.4f}, {best_entry['cell']}, {best_entry['network']}",
        file=sys.stderr,
    )
    return result


def _format_entries(results: list[dict[str, Any]], entry_name: str) -> list[str]:
    """Return the mean test accuracy and latency of the entry `entry_name` in those of `results` that have one."""
    entries = [result[entry_name] for result in results if result.get(entry_name)]
    return [
        format_mean_and_error([entry[key] for entry in entries]) if entries else ""
        for key in ("test_accuracy", "latency_ms")
    ]


def main(arguments: Namespace) -> None:
    """Print the test accuracy and the latency of each method's model on `arguments.dataset`."""
    options = ["--dataset", arguments.dataset, "--time", arguments.time]
    if arguments.test:
        options += ["--test", arguments.test]
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in arguments.methods}
    for seed in get_seeds(arguments):
        for name in results:
            results[name].append(_run_method(name, options, seed))
    print_table(
        ["", "Test accuracy", "ms", "Of the baseline", "ms"],
        [
            [name, *_format_entries(method_results, "best"), *_format_entries(method_results, "baseline")]
            for name, method_results in results.items()
        ],
    )
