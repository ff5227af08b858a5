"""`divnas distance`."""

import numpy as np
import pytest

from divnas_tune import distance_matrix, distance_percentiles
from divnas_tune.cli.main import main
from search_spaces import NB201Space, parse_cell
from tests.helpers import get_cli_error

CELL_STRINGS = ["sep3(0)+max(1)", "SEP5(0) + max(1)", "avg(0)+id(1)"]


@pytest.fixture
def expected_distances():
    return distance_matrix(map(parse_cell, CELL_STRINGS))


def test_two_cells_print_their_distance(capsys, expected_distances):
    assert main(["distance", *CELL_STRINGS[:2]]) == 0
    assert capsys.readouterr().out.startswith(f"{expected_distances[0, 1]:.3f}\n")


def test_three_cells_print_a_distance_matrix(capsys, expected_distances):
    assert main(["distance", *CELL_STRINGS]) == 0
    printed_rows = [line.split()[1:4] for line in capsys.readouterr().out.splitlines()[1:]]
    assert np.array(printed_rows, float) == pytest.approx(expected_distances, abs=5e-4)


def test_no_cells_print_the_percentiles_of_the_space(capsys):
    assert main(["distance", "--space", "NB201"]) == 0
    assert f"--delta {distance_percentiles(NB201Space())[10]:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--space", "nb201", *CELL_STRINGS], "mixes the spaces"),
        (["", "pnasnet5"], "'' is neither"),
        (["pnasnet5"], "two or more"),
        (["pnasnet5", "sep4(0)+max(1)"], "cannot parse"),
        (["pnasnet5", "plain"], "in no search space"),
    ],
)
def test_invalid_cells_are_rejected(capsys, arguments, expected_message):
    assert expected_message in get_cli_error(capsys, "distance", *arguments)
