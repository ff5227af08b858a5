"""A network with the preprocessing and class names that prediction needs, and its safetensors file."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor, nn

from divnas_tune.training.backbones.extractor import FeatureExtractor
from divnas_tune.training.data.cache import DiskImages, ImageArray
from divnas_tune.training.data.dataset import Dataset, DatasetShape
from divnas_tune.training.data.image_folder import read_image_chunks
from divnas_tune.training.data.image_io import FilePath
from divnas_tune.training.data.loader import to_device
from divnas_tune.training.data.pixel_range import PixelRange
from divnas_tune.training.data.resolution import compute_input_size, scale_image_size
from divnas_tune.training.data.splits import Split
from divnas_tune.training.metrics import compute_metrics
from divnas_tune.training.migrations import migrate_model_metadata
from divnas_tune.training.recipes import Recipe, build_network_options, describe_network
from divnas_tune.training.resizing import resize_images
from divnas_tune.training.threads import limit_threads_to_free_cores
from divnas_tune.training.trial_spec import compute_ranking_key
from divnas_tune.utils.files import MODEL_NAME, write_atomically
from search_spaces import build_network, network_cost, parse_cell
from search_spaces.networks.factory import resolve_network_spec
from search_spaces.networks.layers import Cost
from search_spaces.space import Cell

FORMAT_NAME = "divnas-tune model"
FORMAT_VERSION = 4
INFERENCE_PIXELS_PER_BATCH = 128 * 32 * 32
MIN_INFERENCE_BATCH_SIZE = 8


class Model(nn.Module):
    """An image classifier that maps unnormalized images of shape (count, height, width, channels) to logits.

    The network is built from `cell` in the macro-architecture `shape`, as `Recipe.architecture` gives it, with one
    output for each of `classes`. It takes images of `image_size`, normalizes each channel by `mean` and `std`, and
    scales them to the resolution in `shape`, if that has one. `scale` is the pixel range of the training images.
    `auxiliary` adds an auxiliary head for training. With a `backbone`, the network reads its feature map.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        cell: Cell | str,
        *,
        classes: Sequence[str],
        mean: Sequence[float],
        std: Sequence[float],
        image_size: Sequence[int],
        shape: dict[str, Any],
        scale: PixelRange | None = None,
        auxiliary: bool = False,
        backbone: FeatureExtractor | None = None,
    ) -> None:
        super().__init__()
        self.cell = str(cell)
        self.classes = tuple(classes)
        height, width = image_size
        self.image_size = (height, width)
        self.scaled_size = scale_image_size(self.image_size, shape.get("resolution"))
        """The height and width at which the backbone or the network reads an image."""
        self.scale = scale or PixelRange()
        self.architecture = shape
        self.record: dict[str, float] = {}
        """The `steps` and `epochs` of the model's training, and its metrics on the validation split."""
        # The model file stores these at full precision, which the float32 buffers do not keep.
        self._exact_mean = tuple(mean)
        self._exact_std = tuple(std)
        self.backbone = backbone
        self.network = build_network(cell, auxiliary=auxiliary, **self._build_network_options())
        self.network.to(memory_format=torch.channels_last)
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.register_buffer("std", torch.tensor(std), persistent=False)

    @classmethod
    def create_untrained(cls, cell: Cell | str, data: Dataset, recipe: Recipe) -> "Model":
        """Return a model of `cell` for `data` and `recipe`, randomly initialized except for any backbone."""
        parsed_cell = parse_cell(cell) if isinstance(cell, str) else cell
        spec = resolve_network_spec(parsed_cell, **recipe.get_network_options(data))
        recipe = replace(recipe, width=spec.width, depth=spec.depth)
        backbone = None
        if recipe.has_backbone:
            assert recipe.resolution and recipe.cut is not None
            backbone = FeatureExtractor.from_dataset(data, recipe.resolution, [recipe.cut])
        else:
            recipe = replace(recipe, stride=spec.stride)
        return cls(
            cell,
            classes=data.classes,
            mean=data.mean,
            std=data.std,
            image_size=data.image_size,
            scale=data.scale,
            shape=recipe.architecture,
            auxiliary=recipe.auxiliary_weight > 0,
            backbone=backbone,
        )

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> "Model":
        """Return a randomly initialized model from the `description` that `serialize_description` wrote."""
        backbone = None
        if "backbone" in description:
            backbone = FeatureExtractor.from_description(description["backbone"], len(description["mean"]))
        return cls(
            description["cell"],
            classes=description["classes"],
            mean=description["mean"],
            std=description["std"],
            image_size=description["image_size"],
            shape=description["shape"],
            scale=PixelRange.from_dict(description["scale"]),
            backbone=backbone,
        )

    def serialize_description(self) -> dict[str, Any]:
        """Return the JSON object that a model file stores under `model`, from which the network is rebuilt."""
        return {
            "cell": self.cell,
            "classes": self.classes,
            "mean": self._exact_mean,
            "std": self._exact_std,
            "image_size": self.image_size,
            "shape": self.architecture,
            "scale": self.scale.to_dict(),
            **({"backbone": self.backbone.serialize_description()} if self.backbone else {}),
        }

    def forward(self, images: Tensor) -> Any:
        """Return the logits of `images`, paired with the auxiliary head's if the model has one and is training."""
        # The permuted view is already in the channels-last memory format.
        inputs = resize_images(((images - self.mean) / self.std).permute(0, 3, 1, 2), self.scaled_size)
        return self.network(self.backbone(inputs)[0] if self.backbone else inputs)

    def classify_features(self, features: Tensor) -> Tensor:
        """Return the logits of the backbone's `features`, of shape (count, height, width, channels)."""
        return self.network(features.permute(0, 3, 1, 2))

    def describe(self) -> str:
        """Return the cell and the macro-architecture in one line."""
        return describe_network(self.cell, self.architecture, self.backbone.name if self.backbone else None)

    def compute_cost(self) -> Cost:
        """Return the parameters and the multiply-adds of a prediction, including those of any backbone."""
        cost = network_cost(self.cell, **self._build_network_options())
        return cost + self.backbone.feature_shape.cost if self.backbone else cost

    @property
    def params(self) -> int:
        """The number of parameters used for prediction, which excludes those of the auxiliary head."""
        return sum(tensor.numel() for name, tensor in self.named_parameters() if not _is_auxiliary(name))

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The (height, width, channels) of one input image, after any reduction to the model's resolution."""
        return (*compute_input_size(self.image_size, self.architecture.get("resolution")), len(self.mean))

    def logits(
        self, images: ImageArray | Tensor | Sequence[FilePath], *, batch_size: int | None = None
    ) -> Tensor:
        """Return the logits of `images`, of shape (count, classes), computed in evaluation mode.

        `images` is an array of any number of images, or a list of image files, which are decoded as in training.
        At most `batch_size` images are evaluated at a time.
        """
        if isinstance(images, str | os.PathLike):
            raise TypeError("the model takes several images; put one file in a list")
        if isinstance(images, Sequence):
            return self._compute_file_logits(images, batch_size)

        actual_shape = tuple(images.shape)
        height, width = self.image_size
        channel_count = len(self.mean)
        if not isinstance(images, DiskImages) and images.ndim == 3 and channel_count == 1:
            images = images[..., None]
        if tuple(images.shape[1:]) not in ((height, width, channel_count), self.input_shape):
            raise ValueError(
                f"images must have shape (count, {height}, {width}, {channel_count}), got {actual_shape}"
            )
        return self.evaluate_in_batches(self, images, batch_size)

    @torch.no_grad()
    def evaluate_in_batches(
        self, forward: Callable[[Tensor], Tensor], inputs: ImageArray | Tensor, batch_size: int | None
    ) -> Tensor:
        """Return the logits that the method `forward` gives `inputs` in evaluation mode, `batch_size` at a time."""
        self.eval()
        device = self.mean.device
        batch_size = self._resolve_batch_size(batch_size)
        batch_logits = []
        # An empty input still makes one batch, so that the result has the right shape.
        for start in limit_threads_to_free_cores(range(0, max(len(inputs), 1), batch_size)):
            batch = inputs[start : start + batch_size]
            tensor = batch.to(device) if isinstance(batch, Tensor) else to_device(batch.copy(), device)
            batch_logits.append(forward(tensor.float()))
        return torch.cat(batch_logits)

    def predict(self, images: ImageArray | Tensor | Sequence[FilePath]) -> list[str]:
        """Return the predicted class name for each of `images`, an array of images or a list of image files."""
        return [self.classes[index] for index in self.logits(images).argmax(dim=1).tolist()]

    def compute_accuracy(self, split: Split) -> float:
        """Return the fraction of the images in `split` that the model classifies correctly."""
        predicted_labels = self.logits(split.images).argmax(dim=1).cpu().numpy()
        return float((predicted_labels == split.labels).mean())

    def validate(self, split: Split, is_balanced: bool) -> None:
        """Add the metrics on the validation `split` to `record`.

        With `is_balanced`, the loss gives every class the same weight.
        """
        logits = self.logits(split.images)
        self.record.update(compute_metrics(logits, to_device(split.labels, logits.device), is_balanced))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Atomically write the model, without its auxiliary head, to a safetensors file at `path`."""
        tensors = {
            name: tensor.cpu().contiguous()
            for name, tensor in self.state_dict().items()
            if not _is_auxiliary(name)
        }
        metadata = {
            "format": FORMAT_NAME,
            "format_version": str(FORMAT_VERSION),
            "model": json.dumps(self.serialize_description()),
            "record": json.dumps(self.record),
        }
        write_atomically(path, safetensors.torch.save(tensors, metadata))

    def save_if_best(self, path: str, metric: str) -> bool:
        """Save the model to `path`, unless that file holds a model that is at least as good by `metric`.

        Return whether it was saved. A model without a finite `metric` in its `record` never is. A file lock makes
        concurrent calls from several processes safe.
        """
        if not math.isfinite(self.record.get(metric, math.nan)):
            return False
        with FileLock(Path(path).with_name(".best.lock")):
            if os.path.exists(path):
                saved_record = json.loads(_read_metadata(path)["record"])
                if compute_ranking_key(self.record, metric) <= compute_ranking_key(saved_record, metric):
                    return False
            self.save(path)
            return True

    def _build_network_options(self) -> dict[str, Any]:
        dataset_shape = DatasetShape(len(self.classes), self.image_size, len(self._exact_mean), 0)
        feature_shape = self.backbone.feature_shape if self.backbone else None
        return build_network_options(self.architecture, dataset_shape, feature_shape)

    def _compute_file_logits(self, paths: Sequence[FilePath], batch_size: int | None) -> Tensor:
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise TypeError("the model takes a list of files, or one array of all the images")
        if not paths:
            return self.logits(torch.empty(0, *self.input_shape), batch_size=batch_size)
        chunks = read_image_chunks(paths, self.image_size, len(self.mean), self.scale)
        return torch.cat([self.logits(chunk, batch_size=batch_size) for chunk in chunks])

    def _resolve_batch_size(self, requested_size: int | None) -> int:
        """Return the inference batch size. On a CPU it never exceeds the default, whatever the `requested_size`."""
        height, width = self.scaled_size
        default_size = max(MIN_INFERENCE_BATCH_SIZE, INFERENCE_PIXELS_PER_BATCH // (height * width))
        if requested_size is None:
            return default_size
        if self.mean.is_cuda:
            return requested_size
        return min(requested_size, default_size)


def load_model(path: str | os.PathLike[str]) -> Model:
    """Load the model at `path` on the CPU, in evaluation mode.

    `path` is a model file, or the output directory of a search or training, which holds its best model.
    """
    if os.path.isdir(path):
        path = os.path.join(path, MODEL_NAME)
    if not os.path.isfile(path):
        raise FileNotFoundError(
            f"there is no model at {path}; give the output directory of a search or training"
        )
    metadata = _read_metadata(path)
    model = Model.from_description(json.loads(metadata["model"]))
    model.record = json.loads(metadata["record"])
    model.load_state_dict(safetensors.torch.load_file(path))
    return model.eval()


def _is_auxiliary(tensor_name: str) -> bool:
    return tensor_name.startswith("network.auxiliary.")


def _read_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """Return the metadata of the model file at `path`, migrated to the current format."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged or not a safetensors file: {error}") from error
    if metadata.get("format") != FORMAT_NAME:
        raise ValueError(f"{path} holds weights, but not those of a divnas-tune model")
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {metadata['format_version']}; upgrade divnas-tune to read it"
        )
    return migrate_model_metadata(metadata)
