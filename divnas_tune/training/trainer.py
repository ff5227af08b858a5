"""The training loop.

A training consists of steps, and reports metrics after each. A step is one epoch, or in a timed training an equal
part of the training time. An update is one gradient update on one batch.
"""

from __future__ import annotations

import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from divnas_tune.training.checkpoint_id import hash_training_settings, serialize_training_settings
from divnas_tune.training.cuda_graph import CUDAGraphRunner, UpdateFunction
from divnas_tune.training.data.dataset import Dataset
from divnas_tune.training.data.loader import Batch, BatchLoader, sample_balanced_indices
from divnas_tune.training.data.splits import Split
from divnas_tune.training.devices import get_available_memory, resolve_device
from divnas_tune.training.distributed import all_reduce_mean, get_rank, get_world_size
from divnas_tune.training.inputs import prepare_inputs
from divnas_tune.training.memory import estimate_training_memory
from divnas_tune.training.metrics import compute_metrics
from divnas_tune.training.model import Model
from divnas_tune.training.recipes import Recipe, get_default_family, resolve_recipe
from divnas_tune.training.threads import limit_threads_to_free_cores
from divnas_tune.training.train_step import TrainStep
from divnas_tune.utils.validation import check_count, check_seconds
from search_spaces import parse_cell
from search_spaces.space import Cell

CHECKPOINT_VERSION = 1
MIN_UPDATES_TO_COMPILE = 100_000
"""A training with fewer updates would not recover the time that `torch.compile` takes."""
ASSUMED_TIMED_UPDATE_COUNT = 50
"""A conservative estimate of the number of updates in a timed training."""
GPU_SYNC_INTERVAL = 8
"""A GPU runs asynchronously, so a timed training synchronizes with it once in this many updates."""
MAX_VALIDATION_FRACTION = 0.1
"""Between its first and last steps, a timed training validates at most this many images per training image."""


class _LossScalerState(NamedTuple):
    """The state of a `torch.amp.GradScaler`, as a checkpoint stores it."""

    scale: float
    growth_tracker: int


_DISABLED_SCALER_STATE = _LossScalerState(scale=1, growth_tracker=0)


class _StepResult(NamedTuple):
    """The mean training loss of one step, and the number of updates in it."""

    mean_loss: Tensor
    update_count: int


def train(
    cell: Cell | str,
    data: Dataset,
    *,
    steps: int = 20,
    seconds: float | None = None,
    recipe: str | Recipe | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    **changes: Any,
) -> Training:
    """Return an iterator that trains a new network of `cell` on `data`, one step per iteration.

    Each of the `steps` is one epoch. With `seconds`, each is instead an equal part of that time, and the learning
    rate schedule follows the clock. `recipe` is a `Recipe` or the name of one, by default "fast", or "proxy" for
    CIFAR on a GPU. `changes` override its fields, such as `batch_size`, `learning_rate`, `width` and `depth`.
    `seed` determines the initial weights, the batch order and the augmentation. `device` defaults to a GPU if one is
    available.
    """
    if not isinstance(data, Dataset):
        raise TypeError(f"data must come from load_dataset, got {type(data).__name__}")
    device = resolve_device(device)
    if isinstance(cell, str):
        cell = parse_cell(cell)
    steps = check_count("steps", steps)
    seed = check_count("seed", seed, minimum=0)
    if seconds is not None:
        seconds = check_seconds(seconds)
    if not recipe:
        family = get_default_family(data, has_gpu=device.type == "cuda")
        recipe = "proxy" if family == "paper" else "fast"
    return Training(cell, data, steps, resolve_recipe(data, recipe, **changes), seed, device, seconds)


class Training(Iterator[dict[str, float]]):
    """An iterator that runs one training step and yields its metrics. Create it with `train`.

    `model` is the network as trained so far, and `step` and `epochs` count its progress.

    The metrics are `step`, `epochs`, `accuracy`, `balanced_accuracy`, `loss`, `train_loss` and `images_per_second`.
    The accuracies and `loss` always cover the whole validation split, so a timed step that is too short to validate
    repeats their previous values. If the training diverges, they are NaN and the iteration ends.
    """

    def __init__(
        self,
        cell: Cell,
        data: Dataset,
        steps: int,
        recipe: Recipe,
        seed: int,
        device: torch.device,
        seconds: float | None = None,
    ) -> None:
        self.data = data
        self.steps = steps
        self.recipe = recipe
        self.device = device
        self.seconds = seconds
        self.step = 0
        self.epochs = 0.0
        self._seed = seed
        self._has_diverged = False
        self._overrun_seconds = 0.0
        self._validation_metrics: dict[str, float] = {}
        self._images_since_validation = 0

        with self._fork_rng():
            self.model = Model.create_untrained(cell, data, recipe).to(device)
        free_memory = self._estimate_free_memory(cell)
        train_inputs, validation_inputs = prepare_inputs(data, recipe, device)
        self._train_loader = self._create_loader(train_inputs, free_memory)
        self._validation_loader = self._create_loader(validation_inputs, free_memory)

        world_size = get_world_size()
        self._batch_size = min(recipe.batch_size, len(data.train)) // world_size * world_size
        if self._batch_size < 2 * world_size:
            raise ValueError(
                f"{world_size} workers need batches of {2 * world_size} images or more; use fewer workers"
            )
        if seconds and world_size > 1:
            raise ValueError("a timed training cannot use several workers; give steps instead of a time")
        # The incomplete last batch is dropped, so that one set of kernels serves all updates. Different images are
        # dropped in each epoch.
        self._updates_per_epoch = len(data.train) // self._batch_size
        total_update_count = ASSUMED_TIMED_UPDATE_COUNT if seconds else steps * self._updates_per_epoch
        _set_batch_norm_momentum(self.model, total_update_count)

        is_on_gpu = device.type == "cuda"
        should_compile = is_on_gpu and total_update_count >= MIN_UPDATES_TO_COMPILE
        self._train_step = TrainStep(self.model, recipe, data.flip, should_compile)
        self._run_update: UpdateFunction = self._train_step
        if is_on_gpu and world_size == 1:
            self._run_update = CUDAGraphRunner(self._train_step, device)

    def __next__(self) -> dict[str, float]:
        if self.step == self.steps or self._has_diverged:
            raise StopIteration
        start_time = time.perf_counter()
        self.step += 1
        step_seconds = self.seconds / self.steps if self.seconds else 0.0
        result = self._run_step(start_time + step_seconds - self._overrun_seconds, step_seconds)
        all_reduce_mean([result.mean_loss, *self.model.network.buffers()])
        train_loss = result.mean_loss.item()
        self._has_diverged = not math.isfinite(train_loss)
        image_count = result.update_count * self._batch_size
        self._images_since_validation += image_count

        self.model.record = {"steps": self.step, "epochs": round(self.epochs, 2)}
        if self._is_validation_due():
            self._validation_metrics = self._compute_validation_metrics()
            self._images_since_validation = 0
            self.model.record.update(self._validation_metrics)

        elapsed_seconds = time.perf_counter() - start_time
        self._overrun_seconds += elapsed_seconds - step_seconds
        return {
            "step": self.step,
            "epochs": self.epochs,
            **self._validation_metrics,
            "train_loss": train_loss,
            "images_per_second": image_count / elapsed_seconds,
        }

    def set_remaining_seconds(self, seconds: float) -> None:
        """Divide `seconds` equally among the remaining steps of a timed training."""
        self.seconds = seconds * self.steps / (self.steps - self.step)

    def compute_checkpoint_id(self, fingerprint: str) -> str:
        """Return a hash that identifies this training on the dataset with `fingerprint`."""
        serialized_settings = serialize_training_settings(
            cell=self.model.cell,
            fingerprint=fingerprint + (self.data.backbone.checksum if self.data.backbone else ""),
            steps=self.steps,
            recipe=self.recipe,
            seed=self._seed,
            is_timed=bool(self.seconds),
        )
        return hash_training_settings(serialized_settings)

    def serialize_state(self) -> bytes:
        """Return everything that the next step depends on, in the safetensors format.

        No random generator state is stored, because each step's seeds are derived from the step's number.
        """
        tensors = {f"model.{name}": tensor for name, tensor in self.model.state_dict().items()}
        tensors.update(self._get_momentum_buffers())
        scaler_state = self._get_scaler_state()
        counters = [CHECKPOINT_VERSION, self.step, scaler_state.scale, scaler_state.growth_tracker]
        tensors["epochs"] = torch.tensor(self.epochs, dtype=torch.float64)
        tensors["counters"] = torch.tensor(counters, dtype=torch.float64)
        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})

    def load_state(self, content: bytes, origin: str = "the checkpoint") -> None:
        """Restore the state that `serialize_state` returned as `content`.

        Raise a `ValueError` that names `origin` if `content` is damaged, too new or from another training.
        """
        try:
            tensors = safetensors.torch.load(content)
            version, step, loss_scale, growth_tracker = tensors["counters"].tolist()
            if version > CHECKPOINT_VERSION:
                raise ValueError(f"{origin} has format version {version:.0f}; upgrade divnas-tune to read it")
            self.model.load_state_dict({name: tensors[f"model.{name}"] for name in self.model.state_dict()})
            for name, momentum_buffer in self._get_momentum_buffers().items():
                momentum_buffer.copy_(tensors[name])
        except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
            raise ValueError(
                f"{origin} is damaged or belongs to another training; remove it to start again"
            ) from error
        self._set_scaler_state(_LossScalerState(loss_scale, int(growth_tracker)))
        self.step = int(step)
        self.epochs = float(
            tensors.get("epochs", step)
        )  # In a checkpoint without `epochs`, steps are epochs.

    def _estimate_free_memory(self, cell: Cell) -> float:
        """Return the bytes of device memory that the training of `cell` leaves for images."""
        if self.device.type != "cuda":
            return math.inf
        available_memory = get_available_memory(self.device)
        return available_memory - estimate_training_memory(cell, self.data.shape, self.recipe, on_gpu=True)

    def _create_loader(self, split: Split, free_memory: float) -> BatchLoader:
        """Return a loader that may use the part of `free_memory` that is proportional to the size of `split`."""
        total_image_count = len(self.data.train) + len(self.data.validation)
        return BatchLoader(split, self.device, free_memory * len(split) / total_image_count)

    def _get_momentum_buffers(self) -> dict[str, Tensor]:
        """Return the optimizer's momentum buffers under their names in a checkpoint."""
        optimizer_state = self._train_step.optimizer.state
        return {
            f"momentum.{index}": optimizer_state[parameter]["momentum_buffer"]
            for index, parameter in enumerate(self._train_step.parameters)
        }

    def _get_scaler_state(self) -> _LossScalerState:
        state_dict = self._train_step.scaler.state_dict()
        if not state_dict:
            return _DISABLED_SCALER_STATE
        return _LossScalerState(state_dict["scale"], state_dict["_growth_tracker"])

    def _set_scaler_state(self, state: _LossScalerState) -> None:
        if state == _DISABLED_SCALER_STATE:
            return  # Keep the default scale. With a scale of 1, float16 gradients would underflow to 0.
        scaler = self._train_step.scaler
        scaler.load_state_dict(
            {**scaler.state_dict(), "scale": state.scale, "_growth_tracker": state.growth_tracker}
        )

    def _is_validation_due(self) -> bool:
        if not self.seconds or not self._validation_metrics or self.step == self.steps or self._has_diverged:
            return True
        return MAX_VALIDATION_FRACTION * self._images_since_validation >= len(self.data.validation)

    def _compute_validation_metrics(self) -> dict[str, float]:
        """Return the metrics on the validation split, all of them NaN if the training has diverged."""
        worker_batch_size = self._batch_size // get_world_size()
        with self._train_step.autocast():
            logits = self.model.evaluate_in_batches(
                self._train_step.classify, self._validation_loader.images, worker_batch_size
            )
        metrics = compute_metrics(logits, self._validation_loader.labels, self.recipe.balanced)
        if self._has_diverged or not all(map(math.isfinite, metrics.values())):
            return dict.fromkeys(metrics, math.nan)
        return metrics

    def _run_step(self, end_time: float, step_seconds: float) -> _StepResult:
        """Train for one epoch, or in a timed training for the step of `step_seconds` that ends at `end_time`."""
        total_loss = torch.zeros((), device=self.device)
        update_count = 0
        initial_epochs = self.epochs
        self.model.train()
        batches = self._generate_batches()
        if (
            self.seconds
        ):  # The thread count affects rounding, and a training by epochs has to be reproducible.
            batches = limit_threads_to_free_cores(batches)
        with (
            self._fork_rng(stream=1 + get_rank()),
            torch.enable_grad(),
            closing(batches),
        ):
            for batch in batches:
                step_progress = self._measure_step_progress(update_count, end_time, step_seconds)
                if step_progress >= 1:
                    if update_count > 0:
                        break
                    # A step that starts after its end time still makes one update, at its midpoint's rate.
                    step_progress = 0.5
                self._train_step.update_schedules(
                    progress=(self.step - 1 + step_progress) / self.steps,
                    epochs=initial_epochs + update_count / self._updates_per_epoch,
                )
                total_loss += self._run_update(batch.images, batch.labels)
                update_count += 1
        self.epochs = initial_epochs + update_count / self._updates_per_epoch
        return _StepResult(total_loss / update_count, update_count)

    def _measure_step_progress(self, update_count: int, end_time: float, step_seconds: float) -> float:
        """Return the completed fraction of the current step, after `update_count` updates in it."""
        if not self.seconds:
            return update_count / self._updates_per_epoch
        if self.device.type == "cuda" and update_count % GPU_SYNC_INTERVAL == 0:
            torch.cuda.current_stream(self.device).synchronize()
        return 1 - (end_time - time.perf_counter()) / step_seconds

    def _generate_batches(self) -> Generator[Batch, None, None]:
        """Yield this worker's batches for one epoch, or indefinitely in a timed training."""
        rank = get_rank()
        world_size = get_world_size()
        sample_count = self._updates_per_epoch * self._batch_size
        labels = self.data.train.labels
        generator = torch.Generator().manual_seed(self._derive_seed(stream=0))
        while True:
            if self.recipe.balanced:
                indices = sample_balanced_indices(labels, sample_count, generator)
            else:
                indices = torch.randperm(len(labels), generator=generator)[:sample_count]
            worker_indices = indices.view(self._updates_per_epoch, world_size, -1)[:, rank]
            yield from self._train_loader.load_batches(worker_indices)
            if not self.seconds:
                return

    def _derive_seed(self, stream: int) -> int:
        """Return the seed of the random `stream` in the current step.

        Stream 0 is shared by all workers, for the initial weights and the batch order. Stream 1 + rank is one
        worker's, for augmentation and drop-path.
        """
        return int(np.random.SeedSequence([self._seed, self.step, stream]).generate_state(1)[0])

    @contextmanager
    def _fork_rng(self, stream: int = 0) -> Iterator[None]:
        """Seed torch's global generators for `stream` of the current step, and restore the caller's state on exit."""
        seed = self._derive_seed(stream)
        gpus = [self.device] if self.device.type == "cuda" else []
        # Graph capture and pinned memory use the current GPU. Index -1 leaves it unchanged.
        with torch.random.fork_rng(devices=gpus), torch.cuda.device(self.device if gpus else -1):
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed(seed)
            yield


def _set_batch_norm_momentum(model: Model, update_count: int) -> None:
    """Raise the batch normalization momentum of `model` if its training has only a small `update_count`.

    With torch's default of 0.1, a very short training would validate with running statistics from its start.
    """
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = min(1.0, max(0.1, 10 / update_count))
