"""Per-class metrics of a classifier, derived from its confusion matrix."""

from collections.abc import Mapping
from typing import NamedTuple

MAX_DISPLAYED_CLASSES = 24
ConfusionMatrix = Mapping[str, Mapping[str, int]]
"""For each true class, the number of its images that were predicted as each class."""


class ClassRow(NamedTuple):
    """The row of the true class `name` in a confusion matrix."""

    name: str
    predictions: Mapping[str, int]
    """The image count for each predicted class."""

    @property
    def image_count(self) -> int:
        """The number of images of this class."""
        return sum(self.predictions.values())

    @property
    def recall(self) -> float:
        """The fraction of the images that are classified correctly."""
        return self.predictions.get(self.name, 0) / self.image_count

    @property
    def is_mostly_misclassified(self) -> bool:
        """Whether the recall is below 0.5."""
        return self.recall < 0.5

    @property
    def most_confused_class(self) -> str | None:
        """The most frequent incorrect prediction, or None if there is none."""
        other_classes = (name for name in self.predictions if name != self.name)
        return max(other_classes, key=self.predictions.__getitem__, default=None)


class ClassTable(NamedTuple):
    """The part of a confusion matrix that the report displays."""

    rows: list[ClassRow]
    columns: list[str]
    """The predicted classes. If there are too many, it is empty, and `rows` holds those of lowest recall."""


def sort_classes_by_recall(confusion: ConfusionMatrix) -> list[ClassRow]:
    """Return the rows of `confusion` in ascending order of recall."""
    return sorted(_list_rows(confusion), key=lambda row: row.recall)


def build_class_table(confusion: ConfusionMatrix) -> ClassTable:
    """Return all of `confusion`, or only its `MAX_DISPLAYED_CLASSES` worst rows if it has more classes."""
    class_names = list(dict.fromkeys([*confusion, *(name for row in confusion.values() for name in row)]))
    if len(class_names) > MAX_DISPLAYED_CLASSES:
        return ClassTable(sort_classes_by_recall(confusion)[:MAX_DISPLAYED_CLASSES], [])
    return ClassTable(_list_rows(confusion), class_names)


def _list_rows(confusion: ConfusionMatrix) -> list[ClassRow]:
    return [ClassRow(name, predictions) for name, predictions in confusion.items()]
