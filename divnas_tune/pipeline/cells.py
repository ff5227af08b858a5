"""Resolves the names by which a user refers to cells and search spaces."""

import os
from collections.abc import Sequence
from pathlib import Path

from divnas_tune.pipeline.output_directory import read_output_file
from divnas_tune.utils.files import RESULT_NAME, get_best_searched_entry
from search_spaces import (
    PNASNET5,
    NB101Cell,
    NB101Space,
    NB201Cell,
    NB201Space,
    PNASCell,
    PNASSpace,
    Space,
    parse_cell,
)
from search_spaces.networks.compact import BASELINE_CELL
from search_spaces.pnas.cell import MAX_BLOCKS
from search_spaces.pnas.layout import OPERATIONS, PAPER_OPERATIONS
from search_spaces.space import BuiltinCell

SPACE_NAMES_BY_CELL_TYPE = {PNASCell: "pnas", NB201Cell: "nb201", NB101Cell: "nb101"}
CELL_SYNTAX_CHARACTERS = frozenset("(~:")
"""The string of every cell of a built-in space contains one of these characters."""


def resolve_cell(name: str, *, exclude_baseline: bool = False) -> BuiltinCell:
    """Return the cell for `name`: a cell string, "pnasnet5", "plain" or an output directory.

    A directory stands for the cell of its best model, or with `exclude_baseline` for its best searched cell.
    """
    directory = Path(name).expanduser()
    if name and os.path.isdir(directory):
        result = read_output_file(directory, RESULT_NAME)
        entry = get_best_searched_entry(result) if exclude_baseline else result["best"]
        return parse_cell(entry["cell"])
    normalized_name = name.strip().lower()
    if normalized_name.replace("-", "") == "pnasnet5":
        return PNASNET5
    if CELL_SYNTAX_CHARACTERS.isdisjoint(name) and normalized_name != str(BASELINE_CELL):
        raise ValueError(f"{name!r} is neither a directory nor a cell; a cell looks like 'sep3(0)+max(1)'")
    return parse_cell(name)


def create_space(space_name: str, max_blocks: int | None, *, include_conv3: bool = False) -> Space:
    """Return the built-in space `space_name`. `max_blocks` and `include_conv3` apply to the PNAS space only."""
    if space_name == "pnas":
        return PNASSpace(
            max_blocks=MAX_BLOCKS if max_blocks is None else max_blocks,
            operations=OPERATIONS if include_conv3 else PAPER_OPERATIONS,
        )
    if max_blocks is not None:
        raise ValueError("--max-blocks applies to --space pnas only; omit it")
    return NB201Space() if space_name == "nb201" else NB101Space()


def infer_space(cells: Sequence[BuiltinCell], space_name: str | None, max_blocks: int | None) -> Space:
    """Return the space that all `cells` belong to, which must agree with `space_name`. The default is PNAS."""
    if BASELINE_CELL in cells:
        raise ValueError("the baseline CNN is in no search space; compare the cells of one space")
    space_names = {SPACE_NAMES_BY_CELL_TYPE[type(cell)] for cell in cells}
    if space_name:
        space_names.add(space_name)
    if len(space_names) > 1:
        raise ValueError(
            f"this mixes the spaces {' and '.join(sorted(space_names))}; compare the cells of one space"
        )
    return create_space(space_names.pop() if space_names else "pnas", max_blocks)
