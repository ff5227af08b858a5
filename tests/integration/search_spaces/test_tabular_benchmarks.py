"""The NAS-Bench spaces against the benchmarks' published tables."""

import csv
import gzip

import pytest

from search_spaces import NB101Space, NB201Space, network_cost

pytestmark = pytest.mark.slow


def read_rows(path):
    with gzip.open(path, "rt") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("dataset_name", "class_count"), [("cifar10", 10), ("cifar100", 100)])
def test_nb201_matches_the_equivalence_classes_and_parameter_counts(
    benchmark_data_directory, dataset_name, class_count
):
    rows = read_rows(benchmark_data_directory / f"nb201_{dataset_name}.csv.gz")
    cells = [NB201Space().parse(row["arch"]) for row in rows]
    assert len(set(cells)) == 6466
    assert len({(row["unique_str"], cell) for row, cell in zip(rows, cells, strict=True)}) == 6466
    for row, cell in zip(rows, cells, strict=True):
        if row["arch"] == str(cell):
            assert network_cost(cell, num_classes=class_count).params == int(row["params"])


def test_nb101_matches_the_strings_and_parameter_counts(benchmark_data_directory):
    for row in read_rows(benchmark_data_directory / "nb101_cifar10_sample.csv.gz"):
        cell = NB101Space().parse(row["arch"])
        assert str(cell) == row["arch"]
        assert cell.params() == int(row["params"])
