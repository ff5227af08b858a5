"""The canonical form of a cell in the compact macro-architecture, where many wirings compute one function.

Wirings have the same form if their networks give equal outputs from equal weights in training mode, by these rules:

- Sums are flattened, and identities are removed.
- Poolings have no weights, so equal ones are one value. Average pooling distributes over a sum, and max pooling
  commutes with a positive factor.
- A batch normalization cancels a positive factor on the input of a branch with weights, or on a stage's output.
- With one cell in each stage, both inputs are one tensor.

The form describes one cell and not the composition of several. With two cells in a stage, cells without weights can
therefore differ in form and build one network. With more, so can cells whose outputs differ by a factor.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import gcd
from typing import NamedTuple

from search_spaces.networks.compact import list_output_indices
from search_spaces.space import Wiring

_POOLING_OPERATIONS = ("max", "avg")

_Sum = dict[int, int]
"""The coefficient of each branch in a sum, by the branch's index."""


class _Branch(NamedTuple):
    """An `operation` on a sum of earlier branches. Branches 0 and 1 are the cell's inputs."""

    operation: str
    summands: _Sum
    expression: str
    """The branch in terms of the inputs. Branches with separate weights can have the same one."""


_INPUTS = (_Branch("", {}, "0"), _Branch("", {}, "1"))


@lru_cache(maxsize=4096)
def canonicalize_wiring(wiring: Wiring, cells_per_stage: int) -> Wiring:
    """Return the canonical form of `wiring` in a network with `cells_per_stage` cells in each stage.

    Each of its values is one operation or a sum of identities, and the last is the output.
    """
    if not cells_per_stage:
        return (((1, "id"),),)
    branches, output = _expand_wiring(wiring, older_index=1 if cells_per_stage == 1 else 0)
    if cells_per_stage == 1 or (cells_per_stage == 2 and _compute_degree(branches, output) is not None):
        output = _remove_common_factor(output)
    return _build_wiring(branches, output)


def _expand_wiring(wiring: Wiring, older_index: int) -> tuple[list[_Branch], _Sum]:
    """Return the branches of `wiring` and its output. The older input is the branch `older_index`."""
    branches = list(_INPUTS)

    def add_branch(operation: str, summands: _Sum) -> int:
        terms = sorted([f"{count}*{branches[index].expression}" for index, count in summands.items()])
        branch = _Branch(operation, summands, f"{operation}({'+'.join(terms)})")
        if operation in _POOLING_OPERATIONS and branch in branches:
            return branches.index(branch)
        branches.append(branch)
        return len(branches) - 1

    def apply_operation(operation: str, summands: _Sum) -> _Sum:
        if operation == "id":
            return summands
        if operation == "avg":
            return {add_branch(operation, {index: 1}): count for index, count in summands.items()}
        factor = gcd(*summands.values()) if operation == "max" else 1
        return {add_branch(operation, _remove_common_factor(summands)): factor}

    values = [{older_index: 1}, {1: 1}]
    for terms in wiring:
        values.append(_add_sums([apply_operation(operation, values[source]) for source, operation in terms]))
    return branches, _add_sums([values[index] for index in list_output_indices(wiring)])


def _add_sums(sums: Sequence[_Sum]) -> _Sum:
    total: _Sum = {}
    for summands in sums:
        for index, count in summands.items():
            total[index] = total.get(index, 0) + count
    return total


def _remove_common_factor(summands: _Sum) -> _Sum:
    factor = gcd(*summands.values())
    return summands if factor == 1 else {index: count // factor for index, count in summands.items()}


def _compute_degree(branches: Sequence[_Branch], output: _Sum) -> int | None:
    """Return the degree, 0 or 1, to which `output` is homogeneous in the newer input, or None if it is not."""
    degrees = [0, 1]
    for operation, summands, _ in (*branches[len(_INPUTS) :], _Branch("", output, "")):
        degree, *other_degrees = {degrees[index] for index in summands}
        if other_degrees:
            return None
        degrees.append(degree if operation in (*_POOLING_OPERATIONS, "") else 0)
    return degrees[-1]


def _build_wiring(branches: Sequence[_Branch], output: _Sum) -> Wiring:
    """Return the wiring of `output`, with `branches` in a depth-first order that their indices do not affect."""
    readers: list[list[tuple[str, int]]] = [[] for _ in branches]
    for _, summands, expression in (*branches, _Branch("", output, "")):
        for index, count in summands.items():
            readers[index].append((expression, count))
    sort_keys = [(branch.expression, sorted(readers[index])) for index, branch in enumerate(branches)]
    values: list[tuple[tuple[int, str], ...]] = []
    value_indices = {0: 0, 1: 1}

    def add_value(terms: tuple[tuple[int, str], ...]) -> int:
        values.append(terms)
        return len(values) + 1

    def list_terms(summands: _Sum) -> tuple[tuple[int, str], ...]:
        terms = []
        for index in sorted(summands, key=lambda index: (sort_keys[index], summands[index])):
            if index not in value_indices:
                source = add_sum(list_terms(branches[index].summands))
                value_indices[index] = add_value(((source, branches[index].operation),))
            terms += [(value_indices[index], "id")] * summands[index]
        return tuple(sorted(terms))

    def add_sum(terms: tuple[tuple[int, str], ...]) -> int:
        if len(terms) == 1:
            return terms[0][0]
        return values.index(terms) + len(_INPUTS) if terms in values else add_value(terms)

    add_value(list_terms(output))
    return tuple(values)
