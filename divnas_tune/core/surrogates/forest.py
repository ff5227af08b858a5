"""Extremely randomized regression trees (Geurts et al., 2006), and their weight beside another model."""

import numpy as np

TREE_COUNT = 24
SUBSAMPLE_FRACTION = 0.8
SPLIT_CANDIDATE_COUNT = 8
MAX_DEPTH = 6
PRIOR_ERROR_COUNT = 2
"""The stacking weight is shrunk toward 0 as if this many more predictions had favored the other model."""
MIN_STACKING_WEIGHT = 0.25
"""A lower weight is within its estimation error, and does not justify the time to fit the forest."""


class Forest:
    """A forest that is fitted deterministically to the (n,) `targets` at the (n, feature_count) `features`.

    Each tree sees a random subsample. All trees grow together, one depth at a time, in array operations. The nodes
    of one depth are numbered across the trees, and node i has the children 2i and 2i + 1.
    """

    def __init__(self, features: np.ndarray, targets: np.ndarray) -> None:
        rng = np.random.default_rng(0)
        self._features = features
        self._targets = targets
        self._is_in_bag = rng.random((TREE_COUNT, len(targets))) < SUBSAMPLE_FRACTION
        self._splits: list[tuple[np.ndarray, np.ndarray]] = []
        """For each depth, the feature index and the threshold of each node."""
        self._leaf_means = np.full(TREE_COUNT, targets.mean())
        nodes, rows = np.nonzero(self._is_in_bag)
        varying_columns = np.flatnonzero(np.ptp(features, axis=0))
        for _ in range(MAX_DEPTH if len(varying_columns) else 0):
            candidate_columns = rng.choice(varying_columns, (SPLIT_CANDIDATE_COUNT, len(self._leaf_means)))
            columns, thresholds = self._select_splits(nodes, rows, candidate_columns, rng)
            self._splits.append((columns, thresholds))
            nodes = 2 * nodes + (features[rows, columns[nodes]] > thresholds[nodes])
            counts = np.bincount(nodes, minlength=2 * len(columns))
            sums = np.bincount(nodes, targets[rows], len(counts))
            self._leaf_means = np.where(counts > 0, sums / counts.clip(1), self._leaf_means.repeat(2))

    def predict(self, features: np.ndarray) -> np.ndarray:
        """Return the mean prediction of the trees for each row of `features`."""
        return self._predict_by_tree(features).mean(axis=0)

    def estimate_stacking_weight(self, other_predictions: np.ndarray) -> float:
        """Return the forest's weight, from 0 to 1, in the best mixture with another model (Breiman, 1996).

        `other_predictions` are that model's leave-one-out predictions of the targets. The forest's are those of
        the trees that did not see the target.
        """
        is_out_of_bag = ~self._is_in_bag
        differences = ((self._predict_by_tree(self._features) - other_predictions) * is_out_of_bag).sum(
            axis=0
        )
        differences /= is_out_of_bag.sum(axis=0).clip(1)
        errors = self._targets - other_predictions
        denominator = differences @ differences + PRIOR_ERROR_COUNT * np.mean(errors**2)
        weight = round(float(differences @ errors / denominator), 2) if denominator else 0.0
        return min(weight, 1.0) if weight >= MIN_STACKING_WEIGHT else 0.0

    def _select_splits(
        self, nodes: np.ndarray, rows: np.ndarray, columns: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the feature index and the threshold that reduce each node's squared error most.

        Sample `rows[i]` is in the node `nodes[i]`. `columns` has the candidate features, with shape
        (candidate_count, node_count). A candidate's threshold is halfway between two of the node's samples.
        """
        candidate_count, node_count = columns.shape
        targets = self._targets[rows]
        counts = np.bincount(nodes, minlength=node_count)
        sums = np.bincount(nodes, targets, node_count)
        offsets = np.cumsum(counts) - counts + (rng.random((2, *columns.shape)) * counts).astype(int)
        pivot_rows = rows[np.argsort(nodes, kind="stable")].take(offsets, mode="clip")
        thresholds = self._features[pivot_rows, columns].mean(axis=0)
        is_right = self._features[rows, columns[:, nodes]] > thresholds[:, nodes]
        bins = (nodes + node_count * np.arange(candidate_count)[:, None]).ravel()
        right_counts = np.bincount(bins, is_right.ravel(), columns.size).reshape(columns.shape)
        right_sums = np.bincount(bins, (is_right * targets).ravel(), columns.size).reshape(columns.shape)
        gains = right_sums**2 / right_counts.clip(1) + (sums - right_sums) ** 2 / (
            counts - right_counts
        ).clip(1)
        best_candidates = gains.round(9).argmax(axis=0), np.arange(node_count)
        return columns[best_candidates], thresholds[best_candidates]

    def _predict_by_tree(self, features: np.ndarray) -> np.ndarray:
        rows = np.arange(len(features))
        nodes = np.arange(TREE_COUNT)[:, None].repeat(len(features), axis=1)
        for columns, thresholds in self._splits:
            nodes = 2 * nodes + (features[rows, columns[nodes]] > thresholds[nodes])
        return self._leaf_means[nodes]
