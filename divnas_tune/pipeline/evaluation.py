"""Describes and evaluates a trained model, in the form that `result.json` stores."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from divnas_tune.report.class_metrics import sort_classes_by_recall
from divnas_tune.training import Dataset

if TYPE_CHECKING:
    from divnas_tune.training import Model

type ModelEntry = dict[str, Any]
"""The description of one model in `result.json`."""


class Evaluation(NamedTuple):
    """A model's results on the test split."""

    accuracies: dict[str, float]
    """The keys that the model's entry gains: `test_accuracy` and `test_balanced_accuracy`."""
    class_metrics: dict[str, Any]
    """The keys `recall` and `confusion`, each by the name of the true class."""


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return the keys of `result.json` for `dataset`. Users share that file, so the name has no directory."""
    class_counts = np.bincount(dataset.train.labels, minlength=len(dataset.classes)).tolist()
    return {
        "dataset": Path(dataset.name).name,
        "training_images": dict(zip(dataset.classes, class_counts, strict=True)),
    }


def describe_model(model: Model) -> ModelEntry:
    """Return the entry of `model` with everything that model selection may use, which excludes the test split."""
    from divnas_tune.training.export.latency import latency_ms  # A search starts faster without torch.

    cost = model.compute_cost()
    return {
        "cell": model.cell,
        **model.record,
        "params": cost.params,
        "multiply_adds": cost.multiply_adds,
        "latency_ms": latency_ms(model),
        "network": model.architecture,
        **({"backbone": model.backbone.name} if model.backbone else {}),
    }


def evaluate_on_test_split(model: Model, dataset: Dataset) -> Evaluation:
    """Return the accuracies and the confusion matrix of `model` on the test split of `dataset`."""
    pair_counts = Counter(zip(dataset.test.labels.tolist(), model.predict(dataset.test.images), strict=True))
    confusion: dict[str, dict[str, int]] = {}
    for (label, predicted_class), count in sorted(pair_counts.items()):
        confusion.setdefault(dataset.classes[label], {})[predicted_class] = count
    recall = {row.name: row.recall for row in sort_classes_by_recall(confusion)}
    correct_count = sum(row.get(class_name, 0) for class_name, row in confusion.items())
    return Evaluation(
        accuracies={
            "test_accuracy": correct_count / len(dataset.test),
            "test_balanced_accuracy": sum(recall.values()) / len(recall),
        },
        class_metrics={"recall": recall, "confusion": confusion},
    )
