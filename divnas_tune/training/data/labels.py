"""Images with their raw labels, and the encoding of those labels as class indices that all splits share."""

from __future__ import annotations

import unicodedata
from collections import Counter
from dataclasses import dataclass

import numpy as np

from divnas_tune.training.data.cache import ImageArray
from divnas_tune.training.data.pixel_range import PixelRange


@dataclass(frozen=True)
class LabeledImages:
    """Images and their labels as a source provides them."""

    origin: str
    """The name or path of the source, for messages."""
    images: ImageArray
    """The images, with shape (image_count, height, width, channels)."""
    labels: np.ndarray
    """An integer or a class name for each image."""
    class_names: tuple[str, ...] = ()
    """The classes that integer labels denote, in order, if the source names them."""
    pixel_range: PixelRange | None = None
    """The range of image files. It is None for an array, whose range is inferred from its values."""
    one_hot_width: int = 0
    """The column count if the labels were one-hot. Those are class indices, whatever the training labels start at."""

    @property
    def has_integer_labels(self) -> bool:
        """Whether `labels` holds integers rather than names."""
        return self.labels.dtype.kind != "U"

    def list_classes(self) -> list[str]:
        """Return the names of the classes that occur in `labels`, ordered by label."""
        return self._resolve_class_names(np.unique(self.labels).tolist(), self)

    def encode_labels(self, train: LabeledImages) -> np.ndarray:
        """Return the index of each label among the classes of the training images `train`."""
        class_indices = _index_class_spellings(train.list_classes())
        distinct_labels, inverse = np.unique(self.labels, return_inverse=True)
        indices = []
        for name in self._resolve_class_names(distinct_labels.tolist(), train):
            spelling = name if name in class_indices else normalize_name(name)
            if spelling not in class_indices:
                raise ValueError(f"{self.origin} has the class {name!r}, which the training images lack")
            indices.append(class_indices[spelling])
        return np.array(indices, np.int64)[inverse]

    def _resolve_class_names(self, distinct_labels: list, train: LabeledImages) -> list[str]:
        """Return the class name of each of `distinct_labels`, using the names of `train` if this source has none."""
        if self.one_hot_width and not train.one_hot_width and self.one_hot_width == len(train.list_classes()):
            column_names = self.class_names or train.class_names or train.list_classes()
            return [column_names[label] for label in distinct_labels]
        if not self.has_integer_labels or (train.has_integer_labels and not train.class_names):
            return list(map(str, distinct_labels))
        # A file that lacks some classes does not show whether its labels start at 0 or 1, so it follows `train`.
        has_every_class = len(distinct_labels) == len(self.class_names)
        if self.class_names and (has_every_class or not train.has_integer_labels):
            integer_labels = self._infer_integer_labels()
        else:
            integer_labels = train._infer_integer_labels()
        names_by_label = dict(zip(integer_labels, self.class_names or train.class_names, strict=False))
        return [names_by_label.get(label, str(label)) for label in distinct_labels]

    def _infer_integer_labels(self) -> list[int]:
        """Return the label of each of `class_names`: its index, or else the sorted labels, such as 1 to 10."""
        class_count = len(self.class_names)
        distinct_labels = np.unique(self.labels).tolist()
        if not self.has_integer_labels or 0 <= distinct_labels[0] <= distinct_labels[-1] < class_count:
            return list(range(class_count))
        if len(distinct_labels) != class_count:
            raise ValueError(
                f"{self.origin} names {class_count} classes, "
                f"but its labels run from {distinct_labels[0]} to {distinct_labels[-1]}"
            )
        return distinct_labels


def normalize_name(name: str) -> str:
    """Return `name` case-folded, stripped and in Unicode NFC, as two copies of a directory may differ in those."""
    return unicodedata.normalize("NFC", name).casefold().strip()


def _index_class_spellings(classes: list[str]) -> dict[str, int]:
    """Map every accepted spelling of each of `classes` to its index. An exact spelling takes precedence."""
    # A label file has 7 for a directory named 007.
    unpadded = {name.lstrip("0") or "0": index for index, name in enumerate(classes) if name.isdecimal()}
    name_counts = Counter(map(normalize_name, classes))
    normalized = {
        normalize_name(name): index
        for index, name in enumerate(classes)
        if name_counts[normalize_name(name)] == 1
    }
    exact = {name: index for index, name in enumerate(classes)}
    return unpadded | normalized | exact
