"""The sources of an experiment's accuracies: real training, or a tabular benchmark."""

import math
import multiprocessing
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks.tasks import Task, load_task

from divnas_tune.training import Dataset, load_dataset
from divnas_tune.training.data import legacy_v1
from divnas_tune.training.recipes import RECIPES, Recipe, resolve_recipe, serialize_recipe
from experiments.scales import ExperimentScale
from experiments.store import CacheKey, load_or_compute, migrate_entry
from search_spaces import Cell, PNASSpace, Space

SHORT_RECIPE_NAME = "proxy"
FULL_RECIPE_NAME = "cifar"


class Accuracy(NamedTuple):
    """The accuracies of one training, in percent. The cache stores them in this order.

    Searches read only `validation`, and short trainings have no test accuracies.
    """

    validation: float
    test: float | None = None
    test_top5: float | None = None


@dataclass(frozen=True)
class Evaluator(ABC):
    """Returns the accuracy of a cell. It holds no data, so it is cheap to send to a worker process."""

    scale: ExperimentScale
    output_directory: Path

    @property
    @abstractmethod
    def space(self) -> Space:
        """The space whose cells can be evaluated."""

    @property
    @abstractmethod
    def rung_steps(self) -> tuple[int, ...]:
        """The steps of one or more short trainings, followed by those of the full training."""

    @property
    @abstractmethod
    def short_steps(self) -> int:
        """The entry of `rung_steps` that searches use."""

    @property
    def full_steps(self) -> int:
        """The steps of a full training."""
        return self.rung_steps[-1]

    @abstractmethod
    def compute_source_key(self) -> CacheKey:
        """Return a cache key that identifies every input on which the short accuracies depend."""

    @abstractmethod
    def evaluate(self, cell: Cell | str, steps: int, seed: int) -> Accuracy:
        """Return the accuracies of `cell` after a training of `steps` with `seed`."""


@dataclass(frozen=True)
class TableEvaluator(Evaluator):
    """Looks accuracies up in the tabular benchmark `table_name`."""

    table_directory: Path
    table_name: str

    @property
    def task(self) -> Task:
        """The benchmark, which each process loads once."""
        return load_task(self.table_directory, self.table_name)

    @property
    def space(self) -> Space:
        """The cells of the table."""
        return self.task.space

    @property
    def rung_steps(self) -> tuple[int, ...]:
        """The steps for which the table has results."""
        return self.task.steps

    @property
    def short_steps(self) -> int:
        """The steps of the table's lowest rung."""
        return self.rung_steps[0]

    def compute_source_key(self) -> CacheKey:
        """Return the table's name, its row count and a checksum of its values."""
        cells = self.space.members() or []
        checksum = sum(self.task.evaluate(cell, steps).value for cell in cells for steps in self.rung_steps)
        return {"table": self.table_name, "rows": len(cells), "sum": round(checksum, 6)}

    def evaluate(self, cell: Cell | str, steps: int, seed: int) -> Accuracy:
        """Return the table's value for `cell` and `steps` as both the validation and the test accuracy."""
        value = float(self.task.evaluate(cell, steps).value)
        return Accuracy(validation=value, test=value)


class DatasetSpec(NamedTuple):
    """The source of a dataset, and the size to which it is reduced."""

    source: str
    test_source: str | None
    image_size: int | None
    training_image_count: int | None


@cache
def load_resized_dataset(spec: DatasetSpec) -> Dataset:
    """Return the dataset that `spec` describes. Each process loads it once."""
    from benchmarks.downsampling import (
        resize_dataset,
    )  # It imports torch, which tabular experiments do not need.

    decoded_size = spec.image_size if Path(spec.source).is_dir() else None
    dataset = load_dataset(spec.source, test=spec.test_source, image_size=decoded_size)
    return resize_dataset(dataset, spec.image_size, spec.training_image_count)


@dataclass(frozen=True)
class TrainingEvaluator(Evaluator):
    """Trains PNAS cells on the dataset at `source`, and caches the results in `output_directory`."""

    source: str
    test_source: str | None

    @property
    def dataset_spec(self) -> DatasetSpec:
        """The dataset, at the size that `scale` sets."""
        return DatasetSpec(
            self.source, self.test_source, self.scale.image_size, self.scale.training_image_count
        )

    @property
    def space(self) -> Space:
        """The PNAS space, with the block limit of `scale`."""
        return PNASSpace(max_blocks=self.scale.max_blocks)

    @property
    def rung_steps(self) -> tuple[int, ...]:
        """The rungs of `scale`."""
        return self.scale.rung_steps

    @property
    def short_steps(self) -> int:
        """The short steps of `scale`."""
        return self.scale.short_steps

    def compute_source_key(self) -> CacheKey:
        """Return the fingerprint of the dataset and the recipe of a short training."""
        dataset = load_resized_dataset(self.dataset_spec)
        recipe = self._build_recipe(SHORT_RECIPE_NAME, dataset)
        return {"data": dataset.fingerprint, "recipe": serialize_recipe(recipe)}

    def evaluate(self, cell: Cell | str, steps: int, seed: int) -> Accuracy:
        """Train `cell` for `steps` with `seed`, using the paper's recipe for a short or a full training."""
        recipe_name = FULL_RECIPE_NAME if steps == self.full_steps else SHORT_RECIPE_NAME
        return self.evaluate_recipe(cell, self.dataset_spec, recipe_name, steps, seed)

    def evaluate_recipe(
        self, cell: Cell | str, dataset_spec: DatasetSpec, recipe_name: str, steps: int, seed: int
    ) -> Accuracy:
        """Train `cell` on `dataset_spec` with the recipe `recipe_name`, unless the result is cached."""
        dataset = load_resized_dataset(dataset_spec)
        recipe = self._build_recipe(recipe_name, dataset)
        should_test = recipe_name != SHORT_RECIPE_NAME
        key = {
            "cell": str(cell),
            "data": dataset.fingerprint,
            "test": zlib.crc32(dataset.test.labels.tobytes()) if should_test else None,
            "recipe": serialize_recipe(recipe),
            "steps": steps,
            "seed": seed,
        }
        cache_directory = self.output_directory / "trainings"
        _migrate_version_1_result(cache_directory, key, dataset)

        def train_cell() -> Accuracy:
            return _run_training(
                cell, dataset, recipe, steps, seed, should_test, cache_directory / "unfinished"
            )

        return Accuracy(*load_or_compute(cache_directory, key, train_cell))

    def _build_recipe(self, recipe_name: str, dataset: Dataset) -> Recipe:
        return resolve_recipe(
            dataset, RECIPES[recipe_name], **self.scale.recipe_overrides.get(recipe_name, {})
        )


def _migrate_version_1_result(cache_directory: Path, key: CacheKey, dataset: Dataset) -> None:
    """Convert a result that is stored with the format-1 fingerprint of `dataset` to `key`."""
    migrate_entry(cache_directory, {**key, "data": legacy_v1.compute_fingerprint(dataset)}, key)


def _select_device() -> str:
    """Return the device of this worker process. The workers take the GPUs in round-robin order."""
    import torch

    gpu_count = torch.cuda.device_count()
    if gpu_count == 0:
        return "cpu"
    worker_number = int(multiprocessing.current_process().name.rpartition("-")[2])
    return f"cuda:{worker_number % gpu_count}"


def _run_training(
    cell: Cell | str,
    dataset: Dataset,
    recipe: Recipe,
    steps: int,
    seed: int,
    should_test: bool,
    checkpoint_directory: Path,
) -> Accuracy:
    """Train `cell`, resuming from a checkpoint if there is one. All accuracies of a diverged training are 0."""
    from divnas_tune.training import train
    from divnas_tune.training.checkpoints import CheckpointManager

    training = train(cell, dataset, steps=steps, recipe=recipe, seed=seed, device=_select_device())
    checkpoints = CheckpointManager(training, checkpoint_directory)
    checkpoints.resume()
    for metrics in training:
        validation_accuracy = 100 * metrics["accuracy"]
        if training.step < steps:
            checkpoints.save_if_due()
    accuracies = [validation_accuracy]
    if should_test:
        logits = training.model.logits(dataset.test.images)
        top5_predictions = logits.argsort(dim=1, descending=True)[:, :5].cpu().numpy()
        is_correct = top5_predictions == dataset.test.labels[:, None]
        accuracies += [100 * is_correct[:, 0].mean(), 100 * is_correct.any(axis=1).mean()]
    checkpoints.remove()
    if math.isnan(validation_accuracy):
        accuracies = [0.0] * len(accuracies)
    return Accuracy(*map(float, accuracies))
