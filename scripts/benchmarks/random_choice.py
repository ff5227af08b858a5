"""Runs `divnas search` as a random search, which is a control of the `real` benchmark.

The space, the time limits and the training are unchanged. There are no initial points, and δ = 0 promotes the
cells with the best short results.
"""

import sys
from collections.abc import Sequence
from unittest.mock import patch

import numpy as np

from divnas_tune.cli.main import main
from divnas_tune.core.jobs import Batch
from divnas_tune.core.sampling.sampler import Sampler
from divnas_tune.core.scheduling.schedules import LevelQuota
from search_spaces import PNASSpace
from search_spaces.config import Point
from search_spaces.pnas.layout import OPERATIONS


def sample_random_batch(
    sampler: Sampler, level_quotas: Sequence[LevelQuota], rng: np.random.Generator
) -> Batch:
    """Replace `Sampler.sample_batch` with one point of the space of `sampler`, drawn with `rng`.

    The block count is uniform. A uniformly random cell would nearly always have the maximum, and train slowly.
    """
    [random_point] = sampler.candidate_generator.sample_random_cells(1, rng)
    block_count = int(rng.integers(1, len(random_point.cell.blocks) + 1))
    cell_space = PNASSpace(max_blocks=block_count, operations=OPERATIONS)
    point = Point(random_point.values, cell_space.sample(rng))
    return Batch(level=None, cells=[point], runner_up_cells=[], rung_correlation=0.0)


if __name__ == "__main__":
    with (
        patch.object(Sampler, "sample_batch", sample_random_batch),
        patch("divnas_tune.pipeline.runner.build_initial_points", return_value=[]),
    ):
        sys.exit(main([*sys.argv[1:], "--delta", "0"]))
