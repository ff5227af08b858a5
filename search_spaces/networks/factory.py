"""Building the network of a built-in cell, and computing its cost without building it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from search_spaces import nb101
from search_spaces.nb201 import layout as nb201_layout
from search_spaces.nb201.cell import NB201Cell, NB201Space
from search_spaces.networks import compact
from search_spaces.networks.compact import BASELINE_CELL, BaselineCell
from search_spaces.networks.layers import STAGE_COUNT, ActivationSizes, Cost, NetworkSpec, Size
from search_spaces.pnas import layout as pnas_layout
from search_spaces.pnas.cell import PNASCell, PNASSpace
from search_spaces.space import BuiltinCell, Cell, Space, normalize_cell_string

if TYPE_CHECKING:
    from search_spaces.networks.modules import CellNetwork

STRIDES = (1, 2, 4, 8, 16, 32, 64)
"""The valid strides of the compact stem."""

_PRESETS_BY_CELL_TYPE: dict[type, dict[str, NetworkSpec]] = {
    PNASCell: pnas_layout.PRESETS | compact.PRESETS,
    NB201Cell: nb201_layout.PRESETS | compact.PRESETS,
    BaselineCell: compact.PRESETS,
    compact.CanonicalCell: compact.PRESETS,
    nb101.NB101Cell: nb101.PRESETS,
}
_NO_NETWORK_MESSAGE = (
    "NAS-Bench-101 cells have a graph and a cost but no network; train them with your own code"
)


def parse_cell(text: str) -> BuiltinCell:
    """Return the cell whose string is `text`, from the built-in space that uses its notation."""
    normalized_string = normalize_cell_string(text)
    if normalized_string == str(BASELINE_CELL):
        return BASELINE_CELL
    if "~" in normalized_string:
        return NB201Space().parse(text)
    if ":" in normalized_string:
        return nb101.NB101Space().parse(text)
    return PNASSpace(operations=pnas_layout.OPERATIONS).parse(text)


def find_builtin_space(space_repr: str) -> Space | None:
    """Return the built-in space whose `repr` is `space_repr`, or None if there is none."""
    benchmark_spaces = {repr(space): space for space in (nb101.NB101Space(), NB201Space())}
    return benchmark_spaces.get(space_repr) or PNASSpace.from_repr(space_repr)


def resolve_network_spec(
    cell: Cell,
    *,
    preset: str = "cifar",
    num_classes: int | None = None,
    image_size: int | Size | None = None,
    in_channels: int | None = None,
    width: int | None = None,
    depth: int | None = None,
    stride: int | None = None,
) -> NetworkSpec:
    """Return the `preset` for the type of `cell`, overridden by each other argument that is not None."""
    if type(cell) not in _PRESETS_BY_CELL_TYPE:
        raise TypeError(f"only cells of the built-in spaces have a network, got {type(cell).__name__}")
    presets = _PRESETS_BY_CELL_TYPE[type(cell)]
    if preset not in presets:
        raise ValueError(f"unknown preset {preset!r} for a {type(cell).__name__}; use {' or '.join(presets)}")
    if isinstance(image_size, int):
        image_size = (image_size, image_size)
    overrides: dict[str, Any] = {
        "num_classes": num_classes,
        "image_size": None if image_size is None else tuple(image_size),
        "in_channels": in_channels,
        "width": width,
        "depth": depth,
        "stride": stride,
    }
    if stride is not None and preset != "compact":
        raise ValueError(f"only the compact preset takes a stride, not {preset!r}")
    if stride is not None and stride not in STRIDES:
        raise ValueError(f"stride must be one of {', '.join(map(str, STRIDES))}, got {stride}")
    spec = presets[preset]._replace(**{name: value for name, value in overrides.items() if value is not None})
    _validate_spec(spec)
    return spec


def _validate_spec(spec: NetworkSpec) -> None:
    if spec.stage_count == STAGE_COUNT and (spec.depth < STAGE_COUNT or spec.depth % STAGE_COUNT):
        raise ValueError(f"depth must be 3, 6, 9 or a higher multiple of 3, got {spec.depth}")
    if not spec.stage_count and (spec.depth or spec.width):
        raise ValueError("the linear preset has no cells, so it takes neither a width nor a depth")
    for name, value, minimum in [
        ("depth", spec.depth, spec.stage_count),
        ("width", spec.width, 4 if spec.stage_count else 0),
        ("num_classes", spec.num_classes, 1),
        ("in_channels", spec.in_channels, 1),
        ("image_size", min(spec.image_size), 3 if spec.imagenet_stem_width else 1),
    ]:
        if value < minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {value}")


def _convert_to_cell(cell: Cell | str) -> Any:
    """Parse `cell` if it is a string. `resolve_network_spec` checks that the result is a built-in cell."""
    return parse_cell(cell) if isinstance(cell, str) else cell


def network_cost(cell: Cell | str, **spec_options: Any) -> Cost:
    """Return the parameters and multiply-adds of `build_network(cell, **spec_options)` without building it."""
    builtin_cell = _convert_to_cell(cell)
    spec = resolve_network_spec(builtin_cell, **spec_options)
    if spec.stride:
        return compact.compute_network_cost(builtin_cell.get_wiring(), spec)
    return builtin_cell.compute_cost(spec)


def compute_activation_sizes(cell: Cell | str, **spec_options: Any) -> ActivationSizes:
    """Return the activation sizes per image in training `build_network(cell, **spec_options)`."""
    builtin_cell = _convert_to_cell(cell)
    spec = resolve_network_spec(builtin_cell, **spec_options)
    if spec.stride:
        return compact.compute_network_activations(builtin_cell.get_wiring(), spec)
    if isinstance(builtin_cell, PNASCell):
        return pnas_layout.compute_network_activations(builtin_cell.blocks, spec)
    if isinstance(builtin_cell, NB201Cell):
        return nb201_layout.compute_network_activations(builtin_cell.ops, spec)
    raise ValueError(_NO_NETWORK_MESSAGE)


def build_network(cell: Cell | str, *, auxiliary: bool = False, **spec_options: Any) -> CellNetwork:
    """Return a new torch network for `cell`, a built-in cell or its string. `auxiliary` adds an auxiliary head.

    In `spec_options`, `preset` is "proxy", "cifar" (the default), "mobile", "large" or "compact", or for a feature
    map "head" or "linear". `num_classes`, `image_size`, `in_channels`, `width` (of the first cell), `depth`
    (the number of cells) and the compact stem's `stride` override the preset's values.
    """
    builtin_cell = _convert_to_cell(cell)
    spec = resolve_network_spec(builtin_cell, **spec_options)
    if spec.stride:
        from search_spaces.networks.compact_network import CompactNetwork

        return CompactNetwork(builtin_cell.get_wiring(), spec, auxiliary)
    if isinstance(builtin_cell, PNASCell):
        from search_spaces.pnas.network import PNASNetwork

        return PNASNetwork(builtin_cell.blocks, spec, auxiliary)
    if isinstance(builtin_cell, NB201Cell):
        from search_spaces.nb201.network import NB201Network

        return NB201Network(builtin_cell.ops, spec, auxiliary)
    raise ValueError(_NO_NETWORK_MESSAGE)
