"""The tasks with a value after every training step. Each is an .npz file, which `docs/benchmarks.md` describes."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import numpy as np

from benchmarks.custom_spaces import CustomCell, CustomPool
from benchmarks.tasks import Candidate
from search_spaces import ConfigSpace, Number, Point, Space

LCBENCH_STEPS = 50
LCBENCH_RANGES = {
    "batch_size": Number(16, 512, log=True, integer=True),
    "learning_rate": Number(1e-4, 0.1, log=True),
    "momentum": Number(0.1, 0.99),
    "weight_decay": Number(1e-5, 0.1),
    "num_layers": Number(1, 5, integer=True),
    "max_units": Number(64, 1024, log=True, integer=True),
    "max_dropout": Number(0, 1),
}
UNIT_RANGE = Number(0, 1)


class CurveTask(NamedTuple):
    """A `space` whose candidates train for `max_steps` steps. `get_curve` returns a value to maximize for each."""

    space: Space
    max_steps: int
    get_curve: Callable[[Candidate], Sequence[float]]


class _RecordedConfigs(ConfigSpace):
    """The `points` of the unit cube that a table has a row for."""

    mutate = Space.mutate

    def __init__(self, points: list[Point], cells: Space | None) -> None:
        super().__init__(dict.fromkeys(points[0].values, UNIT_RANGE), cells=cells)
        self._points = points

    def members(self) -> list[Point]:
        """Return the recorded points."""
        return self._points

    def sample(self, rng: np.random.Generator) -> Point:
        """Return a recorded point drawn with `rng`."""
        return self._points[rng.integers(len(self._points))]


@cache
def load_curve_task(path: Path) -> CurveTask:
    """Return the task in the file `path`: a table of curves, or a data set of the LCBench surrogate beside it."""
    with np.load(path) as arrays:
        if "curves" not in arrays:
            return _load_lcbench_task(path.with_name("lcbench.onnx"), int(arrays["dataset_index"]))
        curves = arrays["curves"]
        cells: list = [None] * len(curves)
        pool = None
        if "cells" in arrays:
            rows = zip(arrays["cells"].tolist(), arrays["parameter_counts"].tolist(), strict=True)
            cells = [CustomCell(string, partial(_parse_graph, string), count) for string, count in rows]
            pool = CustomPool(cells)
        space: Space | None = pool
        candidates = cells
        if "names" in arrays:
            names = arrays["names"].tolist()
            configs = [
                dict(zip(names, row, strict=True)) for row in arrays["settings"].astype(float).tolist()
            ]
            candidates = list(map(Point, configs, cells, strict=True))
            space = _RecordedConfigs(candidates, pool)
    if space is None:
        raise ValueError(f"{path} has curves, but neither cells nor names")
    curves_by_string = dict(zip(map(str, candidates), curves.tolist(), strict=True))
    return CurveTask(space, curves.shape[1], lambda candidate: curves_by_string[str(candidate)])


def _parse_graph(cell_string: str) -> nx.DiGraph:
    """Return the graph whose nodes are written as "name=operation[attribute:number](source source)"."""
    graph = nx.DiGraph()
    for name, operation, attributes, sources in re.findall(r"(\w+)=(\w+)(\[.*?\])?\((.*?)\)", cell_string):
        numbers = {key: int(number) for key, number in re.findall(r"(\w+):(\d+)", attributes)}
        graph.add_node(name, op=operation, **numbers)
        graph.add_edges_from((source, name) for source in sources.split())
    return graph


def _load_lcbench_task(model_path: Path, dataset_index: int) -> CurveTask:
    """Load YAHPO Gym's surrogate of LCBench (Zimmer et al., 2021; Pfisterer et al., 2022)."""
    import onnxruntime

    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_path, session_options)
    epochs = np.arange(2, LCBENCH_STEPS + 2)  # The surrogate's first epoch is the untrained network.

    def predict_curve(point: Point) -> list[float]:
        config = [LCBENCH_RANGES[name].from_unit(unit_value) for name, unit_value in point.values.items()]
        numbers = np.column_stack([epochs, np.tile(config, (LCBENCH_STEPS, 1))]).astype(np.float32)
        categories = np.full((LCBENCH_STEPS, 1), dataset_index, np.int32)
        return session.run(None, {"x_cat": categories, "x_cont": numbers})[0][:, 1].tolist()

    return CurveTask(ConfigSpace(dict.fromkeys(LCBENCH_RANGES, UNIT_RANGE)), LCBENCH_STEPS, predict_curve)
