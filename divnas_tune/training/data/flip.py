"""A statistical test of whether horizontal flipping is a safe augmentation for a data set.

Flipping is unsafe if an image's orientation determines its class, as with left and right arrows. With features f,
the difference f(image) - f(mirror image) contains exactly what a flip changes. A ridge regression predicts the class
from that difference. If every class is symmetric, an image's leave-one-out score for its true class is as likely to
be negative as positive. Flipping is unsafe if a one-sided sign test rejects that for any class, after a Bonferroni
correction, or for all classes pooled.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from divnas_tune.training.data.splits import Split

DEFAULT_SAMPLE_SIZE = 1000
MAX_SAMPLE_SIZE = 6000
MIN_IMAGES_PER_CLASS = 30
"""The sample grows from `DEFAULT_SAMPLE_SIZE` up to `MAX_SAMPLE_SIZE`, so that each class gets this many images."""
MAX_SIDE = 32
PATCH_SIDE = 5
FILTER_COUNT = 32
RIDGE_PENALTY = 0.3
"""The L2 penalty, relative to the mean squared norm of a feature vector."""
UNSAFE_ORIENTATION_RATE = 0.7
"""The fraction of a class's images whose orientation must be predicted correctly. The chance level is 0.5."""
SIGNIFICANCE_LEVEL = 0.05
CHUNK_SIZE = 64


class FlipDecision(NamedTuple):
    """Whether to flip training images, and a sentence that gives the reason."""

    is_safe: bool
    explanation: str


def decide_flip(splits: Sequence[Split], classes: Sequence[str]) -> FlipDecision:
    """Return whether flipping preserves `classes`, as tested on a sample of `splits`."""
    from scipy.special import bdtrc  # Every worker imports this module, and none needs SciPy.

    features, labels = _sample_features(splits, len(classes))
    scores = _compute_leave_one_out_scores(features, labels)
    positive_counts = np.bincount(labels, scores > 0, len(classes))
    # An image that equals its mirror image scores 0, and is no evidence either way.
    counts = np.bincount(labels, scores != 0, len(classes))
    rates = positive_counts / counts.clip(1)
    p_values = bdtrc(positive_counts - 1, counts.astype(int), 0.5)
    is_oriented = (rates >= UNSAFE_ORIENTATION_RATE) & (p_values * len(classes) < SIGNIFICANCE_LEVEL)
    pooled_p_value = bdtrc(positive_counts.sum() - 1, int(counts.sum()), 0.5)
    is_oriented_overall = (
        positive_counts.sum() >= UNSAFE_ORIENTATION_RATE * counts.sum()
        and pooled_p_value < SIGNIFICANCE_LEVEL
    )
    if is_oriented.any() or is_oriented_overall:
        class_name = classes[p_values.argmin()]
        return FlipDecision(False, f"the images of the class {class_name!r} differ from their mirror images")
    # Grayscale images are often digits or text, so they are flipped only if the test had enough power.
    if splits[0].images.shape[3] < 3 and len(labels) < MIN_IMAGES_PER_CLASS * len(classes):
        return FlipDecision(False, "there are too few to show that their classes are symmetric")
    return FlipDecision(True, "no class was found to differ from its mirror images")


def _sample_balanced_indices(labels: np.ndarray, digests: np.ndarray, class_count: int) -> np.ndarray:
    """Return the sorted indices of a sample with distinct `digests`, drawn round-robin from the classes."""
    # Sorting by digest is a shuffle that does not depend on the order of the files.
    distinct_indices = np.unique(digests, return_index=True)[1]
    order = distinct_indices[np.argsort(labels[distinct_indices], kind="stable")]
    ranks_in_class = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    sample_size = np.clip(MIN_IMAGES_PER_CLASS * class_count, DEFAULT_SAMPLE_SIZE, MAX_SAMPLE_SIZE)
    return np.sort(order[np.argsort(ranks_in_class, kind="stable")[:sample_size]])


def _sample_features(splits: Sequence[Split], class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the feature differences of a sample, with shape (image_count, feature_count), and its labels."""
    labels = np.concatenate([split.labels for split in splits])
    digests = np.concatenate([split.summary["digest"] for split in splits])
    indices = _sample_balanced_indices(labels, digests, class_count)
    chunks = []
    offset = 0
    for split in splits:
        rows = indices[(offset <= indices) & (indices < offset + len(split))] - offset
        offset += len(split)
        for start in range(0, len(rows), CHUNK_SIZE):
            views = _build_views(split.images[rows[start : start + CHUNK_SIZE]])
            differences = [_extract_features(view) - _extract_features(view[:, :, ::-1]) for view in views]
            chunks.append(np.concatenate(differences, axis=1))
    return np.concatenate(chunks), labels[indices]


def _build_views(images: np.ndarray) -> list[np.ndarray]:
    """Return `images` downsampled, and for large images also center crops, which preserve fine textures."""
    height, width = images.shape[1:3]
    y_margin = max(height - MAX_SIDE, 0) // 2
    x_margin = max(width - MAX_SIDE, 0) // 2
    views = [images]
    if y_margin or x_margin:
        views.append(images[:, y_margin : height - y_margin, x_margin : width - x_margin])
    return list(map(_downsample_images, views))


def _downsample_images(images: np.ndarray) -> np.ndarray:
    """Average-pool `images` to at most `MAX_SIDE` pixels per side, and standardize each image."""
    for axis in (1, 2):
        images = _average_bins(images, axis, MAX_SIDE)
    images = images - images.mean(axis=(1, 2, 3), keepdims=True)
    images /= np.abs(images).max(axis=(1, 2, 3), keepdims=True) + 1e-30
    return (images / (images.std(axis=(1, 2, 3), keepdims=True) + 1e-6)).astype(np.float32)


def _average_bins(array: np.ndarray, axis: int, bin_count: int) -> np.ndarray:
    """Average `array` along `axis` in at most `bin_count` equal bins, which are symmetric under a flip."""
    length = array.shape[axis]
    if length <= bin_count:
        return array.astype(np.float32)
    edges = np.linspace(0, length, bin_count + 1)[:, None]
    overlaps = np.minimum(edges[1:], np.arange(1, length + 1)) - np.maximum(edges[:-1], np.arange(length))
    weights = (overlaps.clip(0) * bin_count / length).astype(np.float32)
    return np.moveaxis(np.tensordot(weights, array, (1, axis)), 0, axis)


def _extract_features(images: np.ndarray) -> np.ndarray:
    """Return the pooled responses of random filters at two scales (Saxe et al., 2011), one row per image."""
    # The legacy generator's stream is frozen, so the decision is the same in every NumPy release.
    rng = np.random.RandomState(0)
    features = []
    for side in (MAX_SIDE, MAX_SIDE // 2):
        scaled = _average_bins(_average_bins(images, 1, side), 2, side)
        margin = PATCH_SIDE // 2
        padded = np.pad(scaled, [(0, 0), (margin, margin), (margin, margin), (0, 0)], mode="edge")
        patches = sliding_window_view(padded, (PATCH_SIDE, PATCH_SIDE), axis=(1, 2))
        filters = rng.normal(size=(images.shape[3], PATCH_SIDE, PATCH_SIDE, FILTER_COUNT))
        filters -= filters.mean(axis=(1, 2), keepdims=True)
        responses = np.tensordot(patches, filters.astype(np.float32), 3)
        for activations in (np.maximum(responses, 0), np.maximum(-responses, 0)):
            energies = activations * activations
            grid = _average_bins(_average_bins(energies, 1, 2), 2, 2)
            features.append(np.sqrt(grid).reshape(len(images), -1))
            features.append(np.sqrt(grid.mean(axis=(1, 2))))
            features.append(activations.max(axis=(1, 2)))
    return np.concatenate(features, axis=1)


def _compute_leave_one_out_scores(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each image's score for its true class from a ridge regression that was fitted without the image.

    With the fitted value p, the target y and the leverage h, the leave-one-out prediction is (p - h * y) / (1 - h).
    `features` has shape (image_count, feature_count). A symmetric image scores 0.
    """
    is_asymmetric = np.abs(features).max(axis=1) > 1e-3
    scores = np.zeros(len(labels))
    if not is_asymmetric.any():
        return scores
    features = features[is_asymmetric].astype(float)
    labels = labels[is_asymmetric]
    features /= np.sqrt((features**2).mean(axis=0)) + 1e-6
    # Centered targets cancel an orientation that all classes share, such as a watermark's.
    targets = (labels[:, None] == np.arange(labels.max() + 1)).astype(float)
    targets -= targets.mean(axis=0)
    feature_count = features.shape[1]
    gram = features.T @ features + RIDGE_PENALTY * feature_count * np.eye(feature_count)
    projected = np.linalg.solve(gram, features.T).T
    leverages = (projected * features).sum(axis=1)
    fitted_values = (projected * (features.T @ targets).T[labels]).sum(axis=1)
    true_class_targets = targets[np.arange(len(labels)), labels]
    scores[is_asymmetric] = (fitted_values - leverages * true_class_targets) / (1 - leverages)
    return scores
