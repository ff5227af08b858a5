"""Formats the content of a `result.json` as the summary that a command prints at its end."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from divnas_tune.pipeline.reporting import TrainingStatus, format_duration
from divnas_tune.report.class_metrics import sort_classes_by_recall
from divnas_tune.training.recipes import describe_network
from divnas_tune.utils.files import BASELINE_NAME, MODEL_NAME, REPORT_NAME, RESULT_NAME, TRIALS_NAME

if TYPE_CHECKING:
    from divnas_tune.pipeline.evaluation import ModelEntry

LABEL_WIDTH = 15
MAX_LISTED_CLASSES = 3
MIN_IMBALANCE_RATIO = 1.5
"""Class balancing can help a class that the largest class outnumbers by this factor."""


def format_search_summary(output_directory: Path, result: dict[str, Any]) -> str:
    """Return the summary of the search in `output_directory`, whose `result.json` holds `result`."""
    is_balanced = _uses_balanced_accuracy(result)
    lines = [format_model_summary(result, None if is_balanced else "--metric balanced-accuracy")]
    has_backbone = "backbone" in result["best"]
    baseline_name = "linear head" if has_backbone else "baseline CNN"
    if searched_entry := result.get("searched"):
        searched_figures = _format_figures(searched_entry, is_balanced)
        lines += [
            _format_line(
                "Baseline", f"The {baseline_name} beat every searched network, so it is the final model."
            ),
            _format_line("Best searched", f"{searched_figures}: {_format_network(searched_entry)}"),
        ]
    elif baseline_entry := result.get("baseline"):
        baseline_figures = _format_figures(baseline_entry, is_balanced)
        description = _format_network(baseline_entry) if has_backbone else "a plain CNN, trained briefly"
        lines.append(_format_line("Baseline", f"{baseline_figures}: {description}"))
    lines += _format_front(result.get("front", []), is_balanced)

    trial_counts = f"{result['trials']}, of which {result['failed']} failed"
    if out_of_memory_count := result.get("out_of_memory"):
        trial_counts += (
            f", {out_of_memory_count} for lack of memory: the search was biased against larger cells"
        )
    speed = result["images_per_second"]
    lines += [
        _format_line("Trials", trial_counts),
        _format_line(
            "Speed", f"{speed['short']:,.0f} images/s in a short trial, {speed['full']:,.0f} in a full one"
        ),
        _format_line(
            "Files", f"{output_directory}: {REPORT_NAME}, {RESULT_NAME}, {TRIALS_NAME}, {MODEL_NAME}"
        ),
    ]
    return "\n".join(lines)


def format_model_summary(result: dict[str, Any], balancing_option: str | None) -> str:
    """Return the summary of the best model in `result`.

    `balancing_option` is the option to recommend for imbalanced classes, or None if it was already used.
    """
    best_entry = result["best"]
    size = f"{best_entry['params']:,} parameters, {best_entry['multiply_adds']:,} multiply-adds"
    if "latency_ms" in best_entry:
        size += f", {best_entry['latency_ms']:.3g} ms per image"
    lines = [
        _format_line("Cell", _format_network(best_entry)),
        _format_line("Accuracy", _format_both_accuracies(best_entry, _uses_balanced_accuracy(result))),
        _format_line("Size", size),
        *_format_low_recall_classes(result, balancing_option),
    ]
    return "\n".join(lines)


def format_training_status(status: TrainingStatus) -> str:
    """Return the validation metrics, the throughput and the remaining time in `status`."""
    metrics = status.metrics
    return (
        f"step {status.step}/{status.step_count}, accuracy {metrics['accuracy']:.4f}, "
        f"loss {metrics['loss']:.4f}, {metrics['images_per_second']:,.0f} images/s, "
        f"about {format_duration(status.remaining_seconds)} left"
    )


def _uses_balanced_accuracy(result: dict[str, Any]) -> bool:
    return result.get("metric") == "balanced_accuracy"


def _format_line(label: str, content: str) -> str:
    return f"{label:<{LABEL_WIDTH}}{content}"


def _format_network(entry: ModelEntry) -> str:
    """Return the cell and the macro-architecture of `entry`."""
    return describe_network(entry["cell"], entry.get("network", {}), entry.get("backbone"))


def _format_figures(entry: ModelEntry, is_balanced: bool) -> str:
    """Return the accuracies, the latency and the size of `entry`."""
    accuracies = _format_accuracies(entry, is_balanced)
    return f"{accuracies}, {entry['latency_ms']:.3g} ms, {entry['params']:,} parameters"


def _format_accuracies(entry: ModelEntry, is_balanced: bool) -> str:
    key = "balanced_accuracy" if is_balanced else "accuracy"
    return f"{entry[key]:.4f} on validation, {entry[f'test_{key}']:.4f} on test"


def _format_both_accuracies(entry: ModelEntry, is_balanced: bool) -> str:
    """Return the accuracies of the kind that `is_balanced` selects, then the test accuracy of the other kind."""
    accuracies = _format_accuracies(entry, is_balanced)
    if is_balanced:
        return f"balanced: {accuracies} ({entry['test_accuracy']:.4f} unbalanced)"
    if "test_balanced_accuracy" in entry:
        return f"{accuracies} ({entry['test_balanced_accuracy']:.4f} balanced)"
    return accuracies


def _format_front(front: list[ModelEntry], is_balanced: bool) -> list[str]:
    """Return a line for each member of the Pareto `front`, if it has several."""
    if len(front) <= 1:
        return []
    lines = []
    for member, entry in enumerate(front, 1):
        figures = _format_figures(entry, is_balanced)
        if entry["model"] == BASELINE_NAME:
            figures += ": the baseline"
        lines.append(_format_line(f"Member {member}", figures))
    return [*lines, _format_line("", "divnas export --member N exports any of these")]


def _format_low_recall_classes(result: dict[str, Any], balancing_option: str | None) -> list[str]:
    """Return lines about the classes that are mostly misclassified, with advice if one of them is a minority."""
    confusion = result.get("confusion", {})
    rows = [row for row in sort_classes_by_recall(confusion) if row.is_mostly_misclassified]
    lines = [
        _format_line(
            "Low recall",
            f"{row.name!r}: {row.recall:.0%} of {row.image_count:,} test images, "
            f"most often misclassified as {row.most_confused_class!r}",
        )
        for row in rows[:MAX_LISTED_CLASSES]
    ]
    if len(rows) > MAX_LISTED_CLASSES:
        lines.append(_format_line("", f"and {len(rows) - MAX_LISTED_CLASSES:,} more classes"))
    class_sizes = result.get("training_images")
    if not class_sizes:  # A result from an earlier release has only the test counts.
        class_sizes = {name: sum(predictions.values()) for name, predictions in confusion.items()}
    if balancing_option and any(
        MIN_IMBALANCE_RATIO * class_sizes[row.name] <= max(class_sizes.values()) for row in rows
    ):
        lines.append(
            _format_line("", f"The classes differ in size; {balancing_option} gives them equal weight.")
        )
    return lines
