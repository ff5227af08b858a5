"""`divnas distance`."""

import argparse
from collections.abc import Sequence

import numpy as np

from divnas_tune.core.encoding.distance import distance_matrix
from divnas_tune.core.encoding.encoders import distance_percentiles
from divnas_tune.pipeline.cells import infer_space, resolve_cell
from search_spaces import Space
from search_spaces.space import BuiltinCell

EXAMPLE_PERCENTILE = 10
"""The percentile whose distance is shown as an example of --delta."""


def run_command(args: argparse.Namespace) -> None:
    """Print the distances between the cells in `args`, or without cells, the percentiles of a space's distances."""
    cells = [resolve_cell(name, exclude_baseline=True) for name in args.cells]
    space = infer_space(cells, args.space, args.max_blocks)
    if not cells:
        _print_percentiles(space)
    elif len(cells) == 1:
        raise ValueError("give two or more cells to compare, or none for a space's percentiles")
    elif len(cells) == 2:
        _print_pair_distance(cells, space)
    else:
        _print_distance_matrix(cells)


def _print_pair_distance(cells: Sequence[BuiltinCell], space: Space) -> None:
    distance = distance_matrix(cells)[0, 1]
    percentile_distances = list(distance_percentiles(space, np.arange(0.5, 100)).values())
    print(f"{distance:.3f}")
    print(f"{np.searchsorted(percentile_distances, distance)}% of random pairs in {space} are closer.")


def _print_distance_matrix(cells: Sequence[BuiltinCell]) -> None:
    distances = distance_matrix(cells)
    print(" " * 4, *(f"{number:>5}" for number in range(1, len(cells) + 1)))
    for number, (cell, row) in enumerate(zip(cells, distances, strict=True), 1):
        print(f"{number:>4}", *(f"{distance:.3f}" for distance in row), f" {cell}")


def _print_percentiles(space: Space) -> None:
    percentiles = distance_percentiles(space)
    print(f"Distances between random cells of {space}:\n\npercentile  distance")
    for percentile, distance in percentiles.items():
        print(f"{percentile:>10}  {distance:>8.2f}")
    print(
        f"\nWith --delta {percentiles[EXAMPLE_PERCENTILE]:.2f}, each promoted cell excludes about "
        f"{EXAMPLE_PERCENTILE}% of random cells, and more of the cells derived from it.\n"
        "The default, auto, estimates δ from the results."
    )
