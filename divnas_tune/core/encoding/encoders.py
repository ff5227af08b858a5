"""Encoders, which give the search the features, sizes and distances of the candidates in a space."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist, pdist

from divnas_tune.core.encoding.distance import build_distance_row_function, distance_matrix
from divnas_tune.core.encoding.features import GraphFeatures
from search_spaces import Choice, ConfigSpace, ModelCell, ModelSpace, Point, Space
from search_spaces.config import get_cell
from search_spaces.dimensions import Dimension
from search_spaces.graph import Graph, get_graph
from search_spaces.space import Cell

# These limits bound time and memory.
REFERENCE_CELL_COUNT = 256
REFERENCE_MODEL_COUNT = 32
"""The reference sample of a `ModelSpace` is smaller, because each model has to be traced."""
MAX_CACHED_CELLS = 16384
MAX_CACHED_VALUES = 2**17
MAX_COMPARED_NODES = 16384
MAX_ONE_HOT_COLUMNS = 64

SIZE_FEATURE_SCALE = 0.4
"""With this scale, size has as much variance as one of the six groups of graph features."""
SIZE_SATURATION = 3.0
"""Standardized sizes saturate here. Sampling finds no cell beyond it, so there are no data to extrapolate from."""
COSINE_FREQUENCIES = np.arange(1, 13)
"""The frequencies of the cosine basis for the main effect of a numeric dimension."""
NEAR_DUPLICATE_PROBABILITY = 1e-3
"""At most this fraction of the pairs of random cells count as near-duplicates."""
DEFAULT_PERCENTILES = (1, 5, 10, 25, 50, 75, 90)

type Candidate = Any
"""A member of a space: a `Cell`, or a `Point` of a `ConfigSpace`. The type depends on the space."""


class EncodedCandidates(NamedTuple):
    """The inputs of the surrogates for `n` candidates."""

    features: np.ndarray
    """The feature vectors, with shape (n, feature_count). Random candidates lie about 1.4 apart."""
    sizes: np.ndarray
    """The (n,) standardized network sizes, which saturate to model diminishing returns. They are 0 if unknown."""
    main_effect_features: np.ndarray
    """A cosine basis of each numeric dimension, for an additive model, with shape (n, basis_size)."""
    boundary_penalties: np.ndarray
    """How close the numeric values lie to the bounds of their ranges, with shape (n,)."""

    @property
    def row_count(self) -> int:
        """The number of candidates."""
        return len(self.sizes)


EncodeFunction = Callable[[Sequence[Candidate]], EncodedCandidates]


class UntracedCandidate(NamedTuple):
    """A placeholder for a model that has not been traced, with predicted `features`."""

    cell_string: str
    features: np.ndarray

    def __str__(self) -> str:
        return self.cell_string


class _CanonicalPair(NamedTuple):
    """A `cell` whose graph is that of its `canonical_cell`, which depends on the other values of its point."""

    cell: Cell
    canonical_cell: Cell

    def build_tuple_graph(self) -> Graph:
        """Return the graph of `canonical_cell`."""
        return get_graph(self.canonical_cell)

    def __str__(self) -> str:
        return f"{self.cell} as {self.canonical_cell}"


def _compute_canonical_form(cell: Candidate, canonicalize: Callable[[Any], Any]) -> Candidate | None:
    """Return `canonicalize(cell)` with its cell as a `_CanonicalPair`, or None if `cell` needs no replacement."""
    if isinstance(cell, _CanonicalPair) or (canonical := canonicalize(cell)) is cell:
        return None
    pair = _CanonicalPair(get_cell(cell), get_cell(canonical))
    return Point(canonical.values, pair) if isinstance(cell, Point) else pair


class Encoder(ABC):
    """The features and distances of the candidates in `space`.

    An encoder depends on the space alone, never on a search's seed or history, so it is rebuilt instead of saved.
    """

    is_hyperparameter_only = False
    """Whether the space has hyperparameters and no cells."""
    median_length_scale = 2.0
    """The prior median of the kernel's length scale."""
    feature_groups: np.ndarray
    """For each feature, the index of the group whose length scale it shares."""
    is_summary_feature: np.ndarray
    """For each feature, whether it is a hyperparameter, a choice, the size or the count of an operation."""
    log_size_std = 0.0
    """The standard deviation of the logarithm of the cells' parameter counts."""
    max_compared_cells = REFERENCE_CELL_COUNT
    """The number of reference cells whose pairwise distances are computed."""
    model_encoder: ModelEncoder | None = None
    """The encoder of the space's cells if they belong to a `ModelSpace`."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self._canonical_cache: dict[str, Candidate | None] = {}
        rng = np.random.default_rng(0)
        self.reference_cells = self._select_reference_cells(
            space.sample(rng) for _ in range(REFERENCE_CELL_COUNT)
        )

    @abstractmethod
    def encode(self, cells: Sequence[Candidate], use_size: bool = True) -> EncodedCandidates:
        """Return the encoding of `cells`. Their sizes are 0 unless `use_size` is true."""

    @abstractmethod
    def compute_distances(self, cells: Sequence[Candidate], others: Sequence[Candidate]) -> np.ndarray:
        """Return the distance from each of `cells` to each of `others`, with shape (len(cells), len(others))."""

    def build_distance_row_function(self, cells: Sequence[Candidate]) -> Callable[[int], np.ndarray]:
        """Return a function that computes one row of `compute_distances(cells, cells)` from its index."""
        return lambda index: self.compute_distances([cells[index]], cells)[0]

    def compute_distance_percentile(self, percentile: float) -> float:
        """Return the `percentile` of `reference_distances`, or 0 if the space has only one cell."""
        if not len(self.reference_distances):
            return 0.0
        return float(np.percentile(self.reference_distances, percentile))

    @cached_property
    def reference_distances(self) -> np.ndarray:
        """The distance between each pair of distinct reference cells, which are a random sample of the space."""
        cells = list({str(cell): cell for cell in self.reference_cells}.values())[: self.max_compared_cells]
        return self.compute_distances(cells, cells)[np.triu_indices(len(cells), 1)]

    @cached_property
    def near_duplicate_radius(self) -> float:
        """The feature distance within which `NEAR_DUPLICATE_PROBABILITY` of the pairs of reference cells lie."""
        distances = pdist(self.encode(self.reference_cells).features)
        return round(float(np.quantile(distances, NEAR_DUPLICATE_PROBABILITY)), 6) if len(distances) else 0.0

    def _select_reference_cells(self, samples: Iterable[Candidate]) -> list[Candidate]:
        return list(samples)

    def _canonicalize(self, cells: Sequence[Candidate]) -> Sequence[Candidate]:
        """Return the form of each of `cells` from which its distances and features are computed."""
        canonicalize = self.space.canonicalize
        if canonicalize is None:
            return cells
        if len(self._canonical_cache) > MAX_CACHED_CELLS:
            self._canonical_cache = {}
        cache = self._canonical_cache
        for cell in cells:
            if str(cell) not in cache:
                cache[str(cell)] = _compute_canonical_form(cell, canonicalize)
        return [cache[str(cell)] or cell for cell in cells]

    def __reduce__(self) -> tuple:
        return get_encoder, (self.space,)


class GraphEncoder(Encoder):
    """Encodes a cell by its size and its `GraphFeatures`, and compares cells by `distance_matrix`."""

    def __init__(self, space: Space, canonical_cells: Sequence[Candidate] | None = None) -> None:
        """Scale the features to `canonical_cells`, which default to the canonical forms of `reference_cells`."""
        super().__init__(space)
        canonical_cells = canonical_cells or self._canonicalize(self.reference_cells)
        graphs = [get_graph(cell) for cell in canonical_cells]
        self._graph_features = GraphFeatures(graphs)
        self.max_compared_cells = MAX_COMPARED_NODES // max(len(graph.nodes) for graph in graphs)
        self.feature_groups = np.concatenate([[0], 1 + self._graph_features.groups])
        self.is_summary_feature = self.feature_groups <= 1
        sizes = self._compute_raw_sizes(canonical_cells)
        self._size_mean = sizes.mean()
        self._size_std = sizes.std() if np.ptp(sizes) else np.inf
        self.log_size_std = 2 * float(np.log(sizes.clip(1)).std())
        self._feature_cache: dict[str, np.ndarray] = {}

    def encode(self, cells: Sequence[Candidate], use_size: bool = True) -> EncodedCandidates:
        """Return the encoding of `cells`, which have no numeric dimensions."""
        features = self._compute_features(self._canonicalize(cells))
        if not use_size:
            features[:, 0] = 0
        return EncodedCandidates(
            features=features,
            sizes=features[:, 0] / SIZE_FEATURE_SCALE,
            main_effect_features=np.zeros((len(cells), 0)),
            boundary_penalties=np.zeros(len(cells)),
        )

    def compute_graph_features(self, cells: Sequence[Cell]) -> np.ndarray:
        """Return a row for each of `cells`, which holds its size followed by the features of its graph."""
        cell_strings = list(map(str, cells))
        if len(self._feature_cache) > MAX_CACHED_CELLS:
            # The cache is replaced instead of cleared, because searches in other threads may be reading it.
            self._feature_cache = {}
        cache = self._feature_cache
        uncached = {
            string: cell for string, cell in zip(cell_strings, cells, strict=True) if string not in cache
        }
        if uncached:
            cache.update(zip(uncached, self._compute_uncached_features(list(uncached.values())), strict=True))
        width = 1 + len(self._graph_features.groups)
        return np.array([cache[string] for string in cell_strings], float).reshape(len(cells), width)

    def compute_distances(self, cells: Sequence[Cell], others: Sequence[Cell]) -> np.ndarray:
        """Return the `distance_matrix` of the canonical forms of `cells` and `others`."""
        return distance_matrix(self._canonicalize(cells), self._canonicalize(others))

    def build_distance_row_function(self, cells: Sequence[Cell]) -> Callable[[int], np.ndarray]:
        """Return the row function of `cells`, which indexes their nodes only once."""
        return build_distance_row_function(self._canonicalize(cells))

    def _compute_features(self, cells: Sequence[Candidate]) -> np.ndarray:
        return self.compute_graph_features(cells)

    def _compute_uncached_features(self, cells: Sequence[Cell]) -> np.ndarray:
        standardized_sizes = (self._compute_raw_sizes(cells) - self._size_mean) / self._size_std
        saturated_sizes = SIZE_SATURATION * np.tanh(standardized_sizes / SIZE_SATURATION)
        graph_features = self._graph_features([get_graph(cell) for cell in cells])
        return np.column_stack([SIZE_FEATURE_SCALE * saturated_sizes, graph_features]).astype(np.float32)

    def _compute_raw_sizes(self, cells: Sequence[Cell]) -> np.ndarray:
        """Return the square root of each cell's parameter count, which is proportional to its network's width."""
        return np.sqrt([_check_parameter_count(cell, self._get_prior_size(cell)) for cell in cells])

    def _get_prior_size(self, cell: Candidate) -> float | None:
        if isinstance(cell, _CanonicalPair):
            # A user's function expects a cell of the space, which a canonical cell need not be.
            has_custom_sizes = self.space.get_size_function() or type(self.space).params is not Space.params
            cell = cell.cell if has_custom_sizes else cell.canonical_cell
        return self.space.get_prior_size(cell)


def _check_parameter_count(cell: Cell, parameter_count: float | None) -> float:
    """Return `parameter_count` as a float, with 0 for None. A single NaN would silently make every prediction NaN."""
    with suppress(TypeError, ValueError):
        value = float(parameter_count or 0)
        if 0 <= value < np.inf:
            return value
    raise ValueError(
        f"params or sized_by must give a finite number of 0 or more, got {parameter_count!r} for {cell}"
    )


class ModelEncoder(GraphEncoder):
    """Encodes a model of a `ModelSpace` by its graph features, followed by the features of its choices.

    The choices capture what no graph shows, such as an initialization scheme.
    """

    space: ModelSpace

    def __init__(self, space: ModelSpace) -> None:
        super().__init__(space)
        self.model_encoder = self
        self._choice_encoder = ConfigEncoder(space.choices.space)
        self.max_compared_cells = min(self.max_compared_cells, REFERENCE_MODEL_COUNT)
        choice_groups = self.feature_groups.max() + 1 + self._choice_encoder.feature_groups
        self.feature_groups = np.concatenate([self.feature_groups, choice_groups])
        self.is_summary_feature = np.concatenate(
            [self.is_summary_feature, self._choice_encoder.is_summary_feature]
        )

    def compute_choice_features(self, cells: Sequence[ModelCell]) -> np.ndarray:
        """Return a row of features for the choices of each of `cells`. It needs no trace."""
        return self._choice_encoder.encode([cell.choice_values.point for cell in cells]).features

    def _select_reference_cells(self, samples: Iterable[Candidate]) -> list[Candidate]:
        traceable_cells = list(islice((cell for cell in samples if cell.trace), REFERENCE_MODEL_COUNT))
        return traceable_cells or [self.space.parse(self.space.valid_cell_string)]

    def _compute_features(self, cells: Sequence[Candidate]) -> np.ndarray:
        traced_cells = [cell for cell in cells if not isinstance(cell, UntracedCandidate)]
        traced_rows = iter(
            np.column_stack(
                [self.compute_graph_features(traced_cells), self.compute_choice_features(traced_cells)]
            )
        )
        rows = [cell.features if isinstance(cell, UntracedCandidate) else next(traced_rows) for cell in cells]
        features = np.array(rows).reshape(len(cells), len(self.feature_groups))
        # After this scaling, both sets of features put random cells as far apart as either would alone.
        features[:, 1:] /= np.sqrt(2)
        return features


class ConfigEncoder(Encoder):
    """Encodes a point of a `ConfigSpace` by its hyperparameters, followed by its cell's features if it has a cell."""

    def __init__(self, space: ConfigSpace) -> None:
        super().__init__(space)
        self._dimensions = space.dimensions
        self._row_cache: dict[str, np.ndarray] = {}
        self.is_hyperparameter_only = space.cells is None
        if self.is_hyperparameter_only:
            self.median_length_scale = 1.0  # Scores vary faster along a numeric range than between graphs.
        self._cell_encoder: GraphEncoder | None = None
        if space.cells is not None:
            canonical_cells = None
            if space.canonicalize:
                canonical_cells = [point.cell for point in self._canonicalize(self.reference_cells)]
            self._cell_encoder = _create_cell_encoder(space.cells, canonical_cells)
        blocks = self._build_feature_blocks(self._normalize_dimensions(self.reference_cells[:1]))
        self.feature_groups = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
        self.is_summary_feature = np.ones(len(self.feature_groups), bool)
        if self._cell_encoder:
            self.is_summary_feature = np.concatenate(
                [self.is_summary_feature, self._cell_encoder.is_summary_feature]
            )
            self.max_compared_cells = self._cell_encoder.max_compared_cells
            self.log_size_std = self._cell_encoder.log_size_std
            self.model_encoder = self._cell_encoder.model_encoder
            cell_groups = len(blocks) + self._cell_encoder.feature_groups
            self.feature_groups = np.concatenate([self.feature_groups, cell_groups])

    def encode(self, cells: Sequence[Point], use_size: bool = True) -> EncodedCandidates:
        """Return the encoding of the points `cells`. `use_size` applies to their cells."""
        cells = self._canonicalize(cells)
        columns = self._normalize_dimensions(cells)
        scale = np.sqrt(len(self._dimensions))
        features = np.concatenate(self._build_feature_blocks(columns), axis=1) / scale
        numeric_names = [
            name for name, dimension in self._dimensions.items() if not isinstance(dimension, Choice)
        ]
        unit_values = (
            np.array([columns[name] for name in numeric_names]).reshape(len(numeric_names), len(cells)).T
        )
        cosines = np.cos(np.pi * unit_values[..., None] * COSINE_FREQUENCIES) / (COSINE_FREQUENCIES * scale)
        main_effect_features = cosines.reshape(len(cells), len(numeric_names) * len(COSINE_FREQUENCIES))
        # Each term has a mean of 0 over the unit interval.
        boundary_penalties = (12 * (unit_values - 0.5) ** 2 - 1).sum(axis=1) / scale
        sizes = np.zeros(len(cells))
        if self._cell_encoder:
            encoded_cells = self._cell_encoder.encode([point.cell for point in cells], use_size)
            features = np.concatenate([features, encoded_cells.features], axis=1)
            sizes = encoded_cells.sizes
        return EncodedCandidates(features, sizes, main_effect_features, boundary_penalties)

    def compute_distances(self, cells: Sequence[Point], others: Sequence[Point]) -> np.ndarray:
        """Return Gower's distance between the points `cells` and `others`, plus the distance between their cells.

        Gower's distance is the mean over the dimensions of a difference from 0 to 1.
        """
        cells = self._canonicalize(cells)
        others = self._canonicalize(others)
        distances = np.zeros((len(cells), len(others)))
        row_values = self._normalize_dimensions(cells)
        column_values = self._normalize_dimensions(others)
        for name, dimension in self._dimensions.items():
            differences = cdist(row_values[name][:, None], column_values[name][:, None], "cityblock")
            if isinstance(dimension, Choice):
                distances += differences > 0
            else:
                distances += np.minimum(differences, 1)
        distances /= len(self._dimensions)
        if self._cell_encoder:
            distances += self._cell_encoder.compute_distances(
                [point.cell for point in cells], [point.cell for point in others]
            )
        return distances

    def _normalize_dimensions(self, points: Sequence[Point]) -> dict[str, np.ndarray]:
        """Return each dimension's values in `points` scaled to [0, 1], or a choice's indices.

        An inactive number is 0.5, and an inactive choice is -1.
        """
        if len(self._row_cache) * len(self._dimensions) > MAX_CACHED_VALUES:
            self._row_cache = {}
        cache = self._row_cache
        rows = []
        for point in points:
            if (row := cache.get(str(point))) is None:
                row = cache[str(point)] = np.array(
                    [
                        _normalize_value(dimension, point.values[name])
                        for name, dimension in self._dimensions.items()
                    ],
                    float,
                )
            rows.append(row)
        columns = np.array(rows).reshape(len(points), len(self._dimensions)).T.copy()
        return dict(zip(self._dimensions, columns, strict=True))

    def _build_feature_blocks(self, columns: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Return the features of each dimension in `columns`, as arrays with a row for each point."""
        blocks = []
        for name, dimension in self._dimensions.items():
            if isinstance(dimension, Choice):
                blocks.append(_encode_choice(dimension, columns[name]))
            else:
                blocks.append(
                    (columns[name][:, None] - 0.5) * np.sqrt(12)
                )  # A uniform value gets variance 1.
        return blocks


def _normalize_value(dimension: Dimension, value: Any) -> float:
    if isinstance(dimension, Choice):
        return -1 if value is None else value
    return 0.5 if value is None else dimension.to_unit(value)


def _encode_choice(choice: Choice, indices: np.ndarray) -> np.ndarray:
    """Return the one-hot encoding of `indices`, plus an ordinal column if the labels of `choice` are numbers."""
    width = min(len(choice.labels), MAX_ONE_HOT_COLUMNS)
    one_hot = (indices[:, None] % width == np.arange(width)).astype(float)
    if not all(type(label) in (int, float) for label in choice.labels):
        return one_hot
    ranks = np.argsort(np.argsort(choice.labels)) / len(choice.labels)
    return np.column_stack([one_hot / 3, 3 * ranks[indices.astype(int)]])


def _create_cell_encoder(space: Space, canonical_cells: Sequence[Candidate] | None = None) -> GraphEncoder:
    return ModelEncoder(space) if isinstance(space, ModelSpace) else GraphEncoder(space, canonical_cells)


_cached_encoder: Encoder | None = None


def get_encoder(space: Space) -> Encoder:
    """Return the encoder of `space`. Successive searches of one space object share it and its cached features."""
    global _cached_encoder
    encoder = _cached_encoder  # It is read once, because another thread may replace it.
    if encoder is None or encoder.space is not space:
        encoder = ConfigEncoder(space) if isinstance(space, ConfigSpace) else _create_cell_encoder(space)
        _cached_encoder = encoder
    return encoder


def distance_percentiles(
    space: Space, percentiles: Iterable[float] = DEFAULT_PERCENTILES
) -> dict[float, float]:
    """Return a dict from each of `percentiles` to that percentile of the distance between random cells of `space`.

    Only pairs of distinct cells count.
    """
    if not isinstance(space, Space):
        raise TypeError(f"space must be a search_spaces.Space, such as PNASSpace(), got {space!r}")
    encoder = get_encoder(space)
    if not len(encoder.reference_distances):
        raise ValueError(f"{space} has only one cell, so it has no distances")
    return {percentile: encoder.compute_distance_percentile(percentile) for percentile in percentiles}
