"""One gradient update, written so that a CUDA graph can capture it."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from divnas_tune.training.data.augmentation import (
    color_jitter,
    mix_examples,
    random_erase,
    random_resized_crop,
    random_shift_and_flip,
)
from divnas_tune.training.devices import has_bfloat16
from divnas_tune.training.distributed import all_reduce_mean
from divnas_tune.training.model import Model
from divnas_tune.training.muon import MOMENTUM, Muon
from divnas_tune.training.recipes import Recipe

WARMUP_FRACTION = 0.03
"""The fraction of a training over which Muon's learning rate rises."""
INITIAL_RATE_FRACTION = 0.1
"""Muon's learning rate at the start of the warmup, as a fraction of its peak."""

type NetworkOutput = Tensor | tuple[Tensor, Tensor]
"""The logits, or for a network that trains an auxiliary head, the logits and the auxiliary logits."""


class TrainStep:
    """Augments a batch and applies one gradient update of `recipe` to `model`, without synchronizing with the host.

    `should_flip` enables random horizontal flips. `should_compile` runs the forward pass through `torch.compile`,
    and falls back to eager mode with a warning if the compilation fails.
    """

    def __init__(self, model: Model, recipe: Recipe, should_flip: bool, should_compile: bool) -> None:
        device = model.mean.device
        self._model = model
        self._recipe = recipe
        # A backbone's filters are not symmetric, so its feature maps cannot be flipped.
        self._should_flip = should_flip and not recipe.reads_features
        self.classify: Callable[[Tensor], Any] = model.classify_features if recipe.reads_features else model
        """The model's forward pass on what the training reads, which are images or feature maps."""
        self._is_compilation_pending = should_compile
        self._forward: Callable[[Tensor], NetworkOutput] = (
            _compile_forward(self.classify) if should_compile else self.classify
        )
        trained_module = model.network if recipe.reads_features else model
        self.parameters = [parameter for parameter in trained_module.parameters() if parameter.requires_grad]
        self._fill_value = torch.zeros((), device=device) if recipe.reads_features else model.mean

        # The scheduled values are tensors, because a CUDA graph would capture a Python number as a constant.
        self._learning_rate = torch.zeros((), device=device)
        self._drop_path_rate = torch.zeros((), device=device)
        self._augmentation_strength = torch.zeros((), device=device)
        model.network.drop_path = self._drop_path_rate if recipe.drop_path else None

        self._dtype = _select_dtype(recipe, device)
        self.optimizer = self._create_optimizer()
        self.scaler = torch.amp.GradScaler("cuda", enabled=self._dtype == torch.float16)

    def update_schedules(self, progress: float, epochs: float = math.inf) -> None:
        """Set the learning rate, the drop-path rate and the augmentation strength for the next update.

        `progress` is the completed fraction of the training, and `epochs` is the number of epochs so far.
        """
        recipe = self._recipe
        if recipe.optimizer == "muon":
            warmup_factor = progress / WARMUP_FRACTION + INITIAL_RATE_FRACTION
            decay_factor = (1 - progress) / (1 - WARMUP_FRACTION)
            rate_factor = min(warmup_factor, 1, decay_factor)
        else:
            rate_factor = (1 + math.cos(math.pi * progress)) / 2
        self._learning_rate.fill_(recipe.learning_rate * rate_factor)
        self._drop_path_rate.fill_(recipe.drop_path * progress)
        self._augmentation_strength.fill_(1 if epochs >= recipe.ramp else epochs / recipe.ramp)

    def autocast(self) -> torch.autocast:
        """Return the mixed-precision context of the forward pass, which is disabled for a float32 training."""
        is_enabled = self._dtype != torch.float32
        dtype = self._dtype if is_enabled else None
        return torch.autocast(self._model.mean.device.type, dtype, enabled=is_enabled, cache_enabled=False)

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        """Train on `images` of shape (count, height, width, channels) and their `labels`, and return the loss."""
        images = self._augment_images(images)
        if self._recipe.mixup:
            probabilities = one_hot(labels, len(self._model.classes))
            images, labels = mix_examples(
                images, probabilities, self._recipe.mixup * self._augmentation_strength
            )
        try:
            loss = self._compute_gradients(images, labels)
        except RuntimeError as error:
            if not self._is_compilation_pending or isinstance(error, torch.OutOfMemoryError):
                raise
            warnings.warn(f"training without torch.compile, which failed: {error}", stacklevel=2)
            self._forward = self.classify
            loss = self._compute_gradients(images, labels)
        self._is_compilation_pending = False
        all_reduce_mean(parameter.grad for parameter in self.parameters)
        self._apply_gradients()
        return loss

    def _create_optimizer(self) -> Muon | torch.optim.SGD:
        """Return the recipe's optimizer, with its momentum buffers allocated."""
        weight_decay = self._recipe.weight_decay
        optimizer: Muon | torch.optim.SGD
        if self._recipe.optimizer == "muon":
            optimizer = Muon(self.parameters, self._learning_rate, weight_decay, self._dtype)
            if self._model.backbone and self._recipe.backbone_learning_rate:
                relative_rate = self._recipe.backbone_learning_rate / self._recipe.learning_rate
                optimizer.mark_as_pretrained(self._model.backbone.parameters(), relative_rate)
        else:
            optimizer = torch.optim.SGD(
                self.parameters, self._learning_rate, MOMENTUM, weight_decay=weight_decay, fused=True
            )
        for parameter in self.parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def _augment_images(self, images: Tensor) -> Tensor:
        recipe = self._recipe
        # Shifts pad with zeros and color jitter scales about zero, so black has to be zero for both.
        black_level = self._model.scale.black_level
        if recipe.reads_features:
            images = images.float()
            black_level = 0
        if black_level:
            images = images - black_level
        images = random_shift_and_flip(images, recipe.shift, self._should_flip, self._augmentation_strength)
        if recipe.crop:
            images = random_resized_crop(images, 1 - recipe.crop)
        if recipe.colour_jitter and not recipe.reads_features:
            images = color_jitter(images, recipe.colour_jitter * self._augmentation_strength)
        if black_level:
            images = images + black_level
        if recipe.erase:
            images = random_erase(images, recipe.erase * self._augmentation_strength, self._fill_value)
        return images

    def _compute_gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        """Run the forward and backward passes, and return the detached loss."""
        self.optimizer.zero_grad()
        with self.autocast():
            loss = compute_loss(self._forward(images), labels, self._recipe)
        self.scaler.scale(loss).backward()
        return loss.detach()

    def _apply_gradients(self) -> None:
        if isinstance(self.optimizer, Muon):  # Muon never uses float16, so its gradients are not scaled.
            self._clip_gradients()
            self.optimizer.step()
        else:
            self.scaler.unscale_(self.optimizer)
            self._clip_gradients()
            self.scaler.step(self.optimizer)
            self.scaler.update()

    def _clip_gradients(self) -> None:
        if self._recipe.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.parameters, self._recipe.clip_norm, foreach=True)


def compute_loss(outputs: NetworkOutput, labels: Tensor, recipe: Recipe) -> Tensor:
    """Return the cross-entropy of `outputs` and `labels`, with the label smoothing and auxiliary weight of `recipe`."""
    if not isinstance(outputs, tuple):
        return cross_entropy(outputs, labels, label_smoothing=recipe.label_smoothing)
    logits, auxiliary_logits = outputs
    loss = cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing)
    auxiliary_loss = cross_entropy(auxiliary_logits, labels, label_smoothing=recipe.label_smoothing)
    return loss + recipe.auxiliary_weight * auxiliary_loss


def _select_dtype(recipe: Recipe, device: torch.device) -> torch.dtype:
    """Return the precision in which `recipe` runs the forward pass on `device`."""
    if recipe.optimizer == "muon":
        # Muon cannot skip an update whose gradients overflowed, so it never uses float16.
        return torch.bfloat16 if has_bfloat16(device) else torch.float32
    if device.type == "cuda":
        return torch.bfloat16 if has_bfloat16(device) else torch.float16
    return torch.float32


def _compile_forward(classify: Callable[[Tensor], NetworkOutput]) -> Callable[[Tensor], NetworkOutput]:
    def forward(images: Tensor) -> NetworkOutput:
        return classify(images)

    # torch compiles one code object for at most 8 networks, so each network gets a separate copy.
    forward.__code__ = forward.__code__.replace()
    # By default torch would start a compiler process for every core, whatever this training's thread limit.
    return torch.compile(forward, dynamic=False, options={"compile_threads": torch.get_num_threads()})
