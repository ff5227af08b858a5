"""The tasks that measure search efficiency. Each defines its space through the public API, as a user would."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
from scipy.spatial import cKDTree

from benchmarks import darts
from benchmarks.custom_spaces import CategoricalSpace, CustomCell, CustomPool, Genotype
from benchmarks.tables import TABLE_SPECS, Evaluation, load_table, read_frame
from divnas_tune.training.trial_spec import compute_short_score
from search_spaces import Cell, Choice, ConfigSpace, NB201Space, Number, Pool, Space, parse_cell
from search_spaces.config import Point
from search_spaces.nb201.cell import NOTATION
from search_spaces.nb201.layout import EDGES, OPERATIONS

PNAS_TABLE_PATH = Path(__file__).with_name("pnas_table.csv")
PNAS_FASHION_TABLE_PATH = Path(__file__).with_name("pnas_fashion_table.csv")

TRANSNAS_EDGE_ATTRIBUTES: list[dict[str, object] | None] = [
    None,
    {"op": "skip", "kernel": 0},
    {"op": "conv", "kernel": 1},
    {"op": "conv", "kernel": 3},
]
"""The options of an edge in TransNAS-Bench-101. The first removes the edge."""

Candidate = Any
"""What a task evaluates: a cell, a cell string or a `Point`, depending on the task's space."""
EvaluationFunction = Callable[[Candidate, int], Evaluation]


@dataclass(frozen=True)
class Task:
    """A search space with an objective that is looked up or predicted instead of trained."""

    space: Space
    steps: tuple[int, ...]
    """The training steps of each rung."""
    evaluate: EvaluationFunction
    """Returns the result of training a candidate for one of `steps`."""
    option_counts: Sequence[int] = ()
    """The number of options at each index of a genotype, or 0 for a float. Empty for a pool."""
    decode_genotype: Callable[[Genotype], Candidate] = tuple
    best_value: float = 0.0
    """The best full result. If it is unknown, the default of 0 makes the regret the negated result."""

    @property
    def budgets(self) -> tuple[int, ...]:
        """The budgets at which the search is measured, in mean full trainings."""
        return (5, 10, 20) if len(self.steps) > 1 else (20, 40, 80)


def _create_lookup(
    rung_steps: tuple[int, ...],
    keys: Sequence[Hashable],
    value_frame: pd.DataFrame,
    seconds: pd.Series | None = None,
) -> EvaluationFunction:
    """Return a function that finds a candidate among `keys` by its string.

    `value_frame` has a row for each key and a column for each rung. Without `seconds`, all rows cost the same.
    """
    row_indices = {str(key): row for row, key in enumerate(keys)}
    values = value_frame.to_numpy(float)
    costs = np.ones(len(values)) if seconds is None else np.asarray(seconds) / np.mean(seconds)

    def evaluate(candidate: Candidate, steps: int) -> Evaluation:
        row = row_indices[str(candidate)]
        return Evaluation(values[row, rung_steps.index(steps)], costs[row] * steps / rung_steps[-1])

    return evaluate


def _create_cells(
    cell_strings: pd.Series, parameter_counts: pd.Series, parse_graph: Callable[[str], nx.DiGraph]
) -> list[CustomCell]:
    return [
        CustomCell(cell_string, partial(parse_graph, cell_string), parameter_count)
        for cell_string, parameter_count in zip(cell_strings, parameter_counts, strict=True)
    ]


def _decode_nb201_genotype(genotype: Genotype) -> str:
    return NOTATION.format(*(OPERATIONS[index] for index in genotype))


def _load_nas_bench_task(name: str, directory: Path) -> Task:
    """Load a table of NAS-Bench-101 or NAS-Bench-201. Only a complete NAS-Bench-201 table has genotypes."""
    table = load_table(directory, name)
    best_value = table.values[:, -1].max()
    if not isinstance(table.space, NB201Space):
        return Task(table.space, table.steps, table.evaluate, best_value=best_value)
    option_counts = [len(OPERATIONS)] * len(EDGES)
    return Task(table.space, table.steps, table.evaluate, option_counts, _decode_nb201_genotype, best_value)


def _parse_nlp_graph(cell_string: str) -> nx.DiGraph:
    """Return the graph of a recurrent cell whose nodes are written as "name=operation(source source)"."""
    nodes = re.findall(r"(\w+)=(\w+)\((.*?)\)", cell_string)
    graph = nx.DiGraph([(source, name) for name, _, sources in nodes for source in sources.split()])
    graph.add_edges_from((name, "output") for name, _, _ in nodes if name.startswith("h_new"))
    operations = {"x": "x", "output": "output", **{name: operation for name, operation, _ in nodes}}
    nx.set_node_attributes(graph, {name: operations.get(name, "h_prev") for name in graph}, "op")
    return graph


def _load_nlp_task(directory: Path) -> Task:
    """Load NAS-Bench-NLP (Klyuchnikov et al., 2020), a pool of recurrent cells."""
    frame = read_frame(directory, "nasbench_nlp_ptb")
    cells = _create_cells(frame["cell"], frame["params"], _parse_nlp_graph)
    rung_steps = (3, 50)
    values = -frame[["loss_e3", "loss_e50"]]
    evaluate = _create_lookup(rung_steps, cells, values, frame["train_seconds"])
    return Task(CustomPool(cells), rung_steps, evaluate, best_value=values["loss_e50"].max())


def _load_darts_surrogate_task(directory: Path) -> Task:
    """Load the NAS-Bench-301 surrogate. Its mean training time is estimated from 200 random cells."""
    surrogate = darts.Surrogate(directory)
    space = CategoricalSpace(darts.OPTION_COUNTS, darts.build_graph, darts.count_parameters)
    rng = np.random.default_rng(0)
    genotypes = [rng.integers(darts.OPTION_COUNTS).tolist() for _ in range(200)]
    mean_seconds = np.mean([surrogate.predict(genotype, darts.FULL_EPOCHS).seconds for genotype in genotypes])

    def evaluate(cell: CustomCell, steps: int) -> Evaluation:
        accuracy = surrogate.predict(cell.genotype, steps).accuracy
        full_seconds = surrogate.predict(cell.genotype, darts.FULL_EPOCHS).seconds
        return Evaluation(accuracy, float(full_seconds / mean_seconds * steps / darts.FULL_EPOCHS))

    return Task(space, (10, darts.FULL_EPOCHS), evaluate, space.option_counts, space.decode_genotype)


def _build_transnas_graph(genotype: Genotype) -> nx.DiGraph:
    """Return the graph of a TransNAS cell, without the nodes that lie on no path from input to output."""
    input_node = 0
    output_node = 3
    graph = nx.DiGraph()
    graph.add_nodes_from(enumerate({"op": operation} for operation in ("input", "add", "add", "output")))
    for edge, option in zip(EDGES, genotype, strict=True):
        attributes = TRANSNAS_EDGE_ATTRIBUTES[option]
        if attributes is not None:
            source, target = edge
            graph.add_node(edge, **attributes)
            nx.add_path(graph, [source, edge, target])
    connected_nodes = nx.descendants(graph, input_node) & nx.ancestors(graph, output_node)
    graph.remove_nodes_from(set(graph) - connected_nodes - {input_node, output_node})
    return graph


def _estimate_transnas_size(genotype: Genotype) -> int:
    """Return a relative parameter count: a constant plus the kernel area of each convolution."""
    return 3 + genotype.count(2) + 9 * genotype.count(3)


def _load_transnas_task(group: str, directory: Path) -> Task:
    """Load the task `group` of TransNAS-Bench-101 (Duan et al., 2021), which has NAS-Bench-201's topology."""
    frame = read_frame(directory, "transnas_micro", group)
    cell_strings = [architecture.replace("_", "")[-len(EDGES) :] for architecture in frame["arch"]]
    option_counts = [len(TRANSNAS_EDGE_ATTRIBUTES)] * len(EDGES)
    space = CategoricalSpace(option_counts, _build_transnas_graph, _estimate_transnas_size)
    evaluate = _create_lookup((1,), cell_strings, frame[["final"]], frame["train_seconds"])
    return Task(space, (1,), evaluate, option_counts, space.decode_genotype, frame["final"].max())


def _decode_config_genotype(space: ConfigSpace, genotype: Genotype) -> Point:
    values = dict(zip(space.dimensions, genotype, strict=True))
    return space.complete_point(values, None, np.random.default_rng(0))


def _create_categorical_task(
    options: Mapping[str, Sequence[object]],
    genotypes: np.ndarray,
    values: pd.Series,
    seconds: pd.Series | None = None,
) -> Task:
    """Return a task of one rung over the categorical `options`. `genotypes` has shape (rows, choices)."""
    space = ConfigSpace({name: Choice(tuple(labels)) for name, labels in options.items()})
    evaluate_genotype = _create_lookup((1,), list(map(tuple, genotypes.tolist())), values.to_frame(), seconds)

    def evaluate(point: Point, steps: int) -> Evaluation:
        return evaluate_genotype(tuple(point.values.values()), steps)

    option_counts = [len(labels) for labels in options.values()]
    return Task(space, (1,), evaluate, option_counts, partial(_decode_config_genotype, space), values.max())


def _load_macro_task(directory: Path) -> Task:
    """Load NAS-Bench-Macro (Su et al., 2021), which chooses one of three blocks for each layer."""
    frame = read_frame(directory, "nasbench_macro_cifar10")
    genotypes = frame["arch"].str.split("-", expand=True).to_numpy(int)
    options = {f"layer{layer}": ("identity", "mb3_k3", "mb6_k5") for layer in range(genotypes.shape[1])}
    return _create_categorical_task(options, genotypes, frame["final"])


def _load_hpolib_task(group: str, directory: Path) -> Task:
    """Load the dataset `group` of the FCNet benchmark (Klein and Hutter, 2019), with nine hyperparameters."""
    frame = read_frame(directory, "hpolib_fcnet", group)
    options = {}
    index_columns = []
    for name in frame.columns[1:10]:
        option_indices, labels = pd.factorize(frame[name], sort=True)
        options[name] = labels.tolist()
        index_columns.append(option_indices)
    genotypes = np.column_stack(index_columns)
    return _create_categorical_task(options, genotypes, -frame["loss_e100"], frame["train_seconds"])


def _load_taskset_task(group: str, directory: Path) -> Task:
    """Load the task `group` of TaskSet (Metz et al., 2020), which tunes eight hyperparameters of Adam.

    A point gets the result of the nearest of 1,000 runs, in log coordinates scaled to [0, 1]. A diverged run has
    a loss of 1.
    """
    frame = read_frame(directory, "taskset_imdb", group)
    hyperparameters = frame[frame.columns[1:9]].copy()
    hyperparameters[["beta1", "beta2"]] = 1 - hyperparameters[["beta1", "beta2"]]
    log_coordinates = np.log(hyperparameters.to_numpy())
    run_tree = cKDTree((log_coordinates - log_coordinates.min(axis=0)) / np.ptp(log_coordinates, axis=0))
    rung_steps = (3, 50)
    values = -np.fmin(frame[["loss_e3", "loss_e50"]], 1)
    evaluate_run = _create_lookup(rung_steps, range(len(frame)), values)
    space = ConfigSpace(dict.fromkeys(hyperparameters, Number(0, 1)))

    def evaluate(point: Point, steps: int) -> Evaluation:
        _, run_index = run_tree.query(list(point.values.values()))
        return evaluate_run(run_index, steps)

    option_counts = [0] * len(space.dimensions)
    decode_genotype = partial(_decode_config_genotype, space)
    return Task(space, rung_steps, evaluate, option_counts, decode_genotype, values["loss_e50"].max())


def _load_yang_task(directory: Path) -> Task:
    """Load the 214 random DARTS cells that Yang et al. (2020) trained for 600 epochs each."""
    frame = read_frame(directory, "yang_darts_cifar10")
    cells = _create_cells(frame["normal"] + ";" + frame["reduce"], frame["params"], darts.parse_graph)
    rung_steps = (20, 50, 100, 600)
    values = frame[[f"acc_e{epoch}" for epoch in rung_steps]]
    evaluate = _create_lookup(rung_steps, cells, values)
    return Task(CustomPool(cells), rung_steps, evaluate, best_value=values["acc_e600"].max())


def _load_pnas_task(table_path: Path, directory: Path) -> Task:
    """Load the table at `table_path`, with the scores that `divnas search` optimizes.

    The table is part of the repository, so `directory` is not used.
    """
    frame = pd.read_csv(table_path).query("seed == 0").set_index("arch")
    rung_steps = (1, 4)
    short_scores = frame["short_accuracy"].combine(frame["short_loss"], compute_short_score)
    values = np.column_stack([short_scores, frame["full_accuracy"]])
    costs = frame[["short_cpu_seconds", "full_cpu_seconds"]].to_numpy() / frame["full_cpu_seconds"].mean()

    def evaluate(cell: Cell, steps: int) -> Evaluation:
        row = frame.index.get_loc(str(cell))
        rung = rung_steps.index(steps)
        return Evaluation(values[row, rung], costs[row, rung])

    # The column holds the size of the full training's network, which `divnas search` knows before any training.
    space = Pool(map(parse_cell, frame.index)).sized_by(lambda cell: frame.at[str(cell), "params"])
    return Task(space, rung_steps, evaluate, best_value=values[:, 1].max())


NAS_BENCH_TASKS = ("cifar10", "cifar100", "cifar100-small", "oneshot", "nb101-e4", "nb101-e12")
OTHER_TASKS: dict[str, Callable[[Path], Task]] = {
    "nlp": _load_nlp_task,
    "darts-surrogate": _load_darts_surrogate_task,
    "taskset-lstm": partial(_load_taskset_task, "patch128_LSTM128_bs64"),
    "taskset-rnn": partial(_load_taskset_task, "patch32_VRNN128_tanh_bs128"),
    "transnas-object": partial(_load_transnas_task, "class_object"),
    "transnas-jigsaw": partial(_load_transnas_task, "jigsaw"),
    "macro": _load_macro_task,
    "hpolib-protein": partial(_load_hpolib_task, "protein_structure"),
}
"""The default tasks of the `regret` benchmark that do not come from NAS-Bench-101 or NAS-Bench-201."""
TASK_LOADERS: dict[str, Callable[[Path], Task]] = {
    **{name: partial(_load_nas_bench_task, name) for name in TABLE_SPECS},
    **OTHER_TASKS,
    "yang-darts": _load_yang_task,
    "pnas": partial(_load_pnas_task, PNAS_TABLE_PATH),
    "pnas-fashion": partial(_load_pnas_task, PNAS_FASHION_TABLE_PATH),
}


@cache
def load_task(directory: Path, name: str) -> Task:
    """Return the task `name`, from the tables in `directory`."""
    return TASK_LOADERS[name](directory)
