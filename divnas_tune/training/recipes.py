"""Training recipes: the network's size, the optimizer and the regularization."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from divnas_tune.training.backbones.backbone import FeatureShape
from divnas_tune.training.data.dataset import Dataset, DatasetShape
from divnas_tune.training.data.resolution import scale_image_size
from divnas_tune.utils.validation import check_count
from search_spaces.networks import compact
from search_spaces.networks.factory import STRIDES, network_cost
from search_spaces.networks.layers import Cost
from search_spaces.space import Cell

FAMILIES = ("fast", "paper")
"""A recipe family is a pair of recipes, one for short trainings and one for full trainings."""
LARGE_IMAGE_SIDE = 96
"""In the "paper" family, images whose shorter side has at least this many pixels get the "mobile" preset."""
MIN_STEM_OUTPUT_SIDE = 14
"""The minimum side of the feature map after the stem. The network halves it twice more."""
SMALL_DATASET_SIZE = 5000
"""A smaller training split gets smaller batches, and so more updates in each epoch."""
MIN_FEATURE_SIDE = 4
BACKBONE_PRESETS = ("head", "linear")
"""The networks of these presets read the feature map of a pretrained backbone."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A network's macro-architecture and its training hyperparameters. `train` accepts each field as a keyword."""

    preset: str
    """The macro-architecture, which supplies `width`, `depth` and `stride` where they are None."""
    width: int | None = None
    """The number of channels in the first cell."""
    depth: int | None = None
    """The number of cells."""
    batch_size: int = 128
    learning_rate: float = 0.025
    weight_decay: float = 5e-4
    clip_norm: float = 5.0
    """The maximum gradient norm. 0 disables clipping."""
    auxiliary_weight: float = 0.0
    """The weight of the auxiliary head's loss. 0 omits the head."""
    drop_path: float = 0.0
    """The drop-path rate in the last cell at the end of training. It rises linearly from 0."""
    label_smoothing: float = 0.0
    shift: float = 1 / 8
    """The maximum random shift of an image, as a fraction of its side."""
    crop: float = 0.0
    """The maximum fraction of an image's area that a random resized crop discards."""
    colour_jitter: float = 0.0
    """The maximum relative change of an image's saturation, contrast and brightness."""
    stride: int | None = None
    """The downsampling factor of the stem, for the "compact" preset only."""
    optimizer: str = "sgd"
    """Either "sgd", with a cosine schedule, or "muon", with a warmup and a linear decay.

    Muon computes in bfloat16 on a CPU that supports it.
    """
    erase: float = 0.0
    """The side of a randomly erased square, as a fraction of the image's side."""
    ramp: float = 0.0
    """The epochs over which the augmentations grow from 0, since a network cannot overfit images seen only once."""
    balanced: bool = False
    """Whether every class is sampled equally often."""
    mixup: float = 0.0
    """The maximum weight with which another image and its label are blended into each image."""
    resolution: int | None = None
    """The length to which the shorter side of each image is scaled. None keeps the data set's size."""
    cut: int | None = None
    """The index of the backbone's feature map that the network reads."""
    backbone_learning_rate: float = 0.0
    """The peak norm of each update of a backbone's tensor, relative to the tensor's. 0 freezes the backbone."""

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size, minimum=2)
        if self.optimizer not in ("sgd", "muon"):
            raise ValueError(f"optimizer must be 'sgd' or 'muon', got {self.optimizer!r}")
        for name in (
            "learning_rate",
            "weight_decay",
            "clip_norm",
            "auxiliary_weight",
            "ramp",
            "backbone_learning_rate",
        ):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be finite and 0 or more, got {getattr(self, name)}")
        for name in ("drop_path", "label_smoothing", "shift", "crop", "colour_jitter", "erase", "mixup"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, got {getattr(self, name)}")
        if self.resolution is not None:
            check_count("resolution", self.resolution)
        if not self.has_backbone and (self.cut is not None or self.backbone_learning_rate):
            raise ValueError(
                "cut and backbone_learning_rate apply only to a network on a pretrained backbone; name one"
            )
        if self.backbone_learning_rate and self.optimizer != "muon":
            raise ValueError(f"backbone_learning_rate needs the optimizer 'muon', got {self.optimizer!r}")

    @property
    def has_backbone(self) -> bool:
        """Whether the network reads the feature map of a pretrained backbone."""
        return self.preset in BACKBONE_PRESETS

    @property
    def is_compact(self) -> bool:
        """Whether the cells are those of the compact macro-architecture, on images or on a backbone."""
        return self.preset in compact.PRESETS

    @property
    def reads_features(self) -> bool:
        """Whether the backbone is frozen, so that training reads stored feature maps instead of images."""
        return self.has_backbone and not self.backbone_learning_rate

    @property
    def architecture(self) -> dict[str, Any]:
        """The macro-architecture: `preset`, `width`, `depth` and, where set, `stride`, `resolution` and `cut`."""
        optional_values = {"stride": self.stride, "resolution": self.resolution, "cut": self.cut}
        return {
            "preset": self.preset,
            "width": self.width,
            "depth": self.depth,
            **{name: value for name, value in optional_values.items() if value is not None},
        }

    def get_feature_shape(self, data: Dataset | DatasetShape) -> FeatureShape | None:
        """Return the feature map that the network reads on `data`, or None if it reads images."""
        shapes = (data.shape if isinstance(data, Dataset) else data).feature_shapes
        if not self.has_backbone:
            return None
        if shapes is None:
            raise ValueError(f"the preset {self.preset!r} needs a pretrained backbone; name one")
        if self.resolution is None or self.resolution not in shapes:
            raise ValueError(
                f"the backbone was captured at the resolutions {sorted(shapes)}, not at {self.resolution}; "
                "add that to resolutions"
            )
        if self.cut is None or self.cut not in shapes[self.resolution]:
            raise ValueError(f"cut must be one of {sorted(shapes[self.resolution])}, got {self.cut}")
        return shapes[self.resolution][self.cut]

    def get_network_options(self, data: Dataset | DatasetShape) -> dict[str, Any]:
        """Return the keywords of `build_network` and `network_cost` for this recipe's network on `data`.

        They describe the network after any backbone.
        """
        shape = data.shape if isinstance(data, Dataset) else data
        return build_network_options(self.architecture, shape, self.get_feature_shape(shape))

    def compute_model_cost(self, cell: Cell | str, data: Dataset | DatasetShape) -> Cost:
        """Return the cost of the whole model of `cell` on `data`, including any backbone."""
        feature_shape = self.get_feature_shape(data)
        cost = network_cost(cell, **self.get_network_options(data))
        return cost + feature_shape.cost if feature_shape else cost


def build_network_options(
    architecture: Mapping[str, Any], dataset_shape: DatasetShape, feature_shape: FeatureShape | None
) -> dict[str, Any]:
    """Return the keywords of `build_network` for `architecture`, on `feature_shape` or else on `dataset_shape`."""
    image_size = scale_image_size(dataset_shape.image_size, architecture.get("resolution"))
    return {
        **{name: value for name, value in architecture.items() if name not in ("resolution", "cut")},
        "num_classes": dataset_shape.num_classes,
        "image_size": feature_shape.size if feature_shape else image_size,
        "in_channels": feature_shape.channels if feature_shape else dataset_shape.in_channels,
    }


def describe_network(cell: str, architecture: Mapping[str, Any], backbone_name: str | None) -> str:
    """Return one line with `cell`, the values of `architecture` and any `backbone_name`."""
    parts = ["linear head" if architecture.get("preset") == "linear" else cell]
    parts += [f"{name} {value}" for name, value in architecture.items() if value and name != "preset"]
    return ", ".join([*parts, f"on {backbone_name}"] if backbone_name else parts)


class RecipePair(NamedTuple):
    """The recipes of a short (low-fidelity) and of a full (full-fidelity) training."""

    short: Recipe
    full: Recipe


class StepCounts(NamedTuple):
    """The epochs of a short and of a full training."""

    short: int
    full: int


RECIPES = {
    "fast": Recipe(
        preset="compact",
        width=32,
        optimizer="muon",
        learning_rate=0.06,
        weight_decay=0.02,
        clip_norm=0.0,
        label_smoothing=0.1,
        erase=0.4,
        ramp=20.0,
    ),
    "head": Recipe(
        preset="head",
        optimizer="muon",
        learning_rate=0.03,
        weight_decay=0.05,
        clip_norm=0.0,
        label_smoothing=0.1,
        erase=0.4,
    ),
    "linear": Recipe(
        preset="linear", optimizer="muon", learning_rate=0.02, weight_decay=0.05, clip_norm=0.0, shift=0.0
    ),
    "proxy": Recipe(preset="proxy"),
    "cifar": Recipe(preset="cifar", batch_size=96, auxiliary_weight=0.4, drop_path=0.4),
    "mobile": Recipe(
        preset="mobile",
        learning_rate=0.1,
        weight_decay=4e-5,
        auxiliary_weight=0.4,
        label_smoothing=0.1,
        shift=0.0,
        crop=0.92,
        colour_jitter=0.4,
    ),
}

# Datasets of tiny images need far smaller networks, and give them few updates in which to learn.
_TINY_IMAGE_OVERRIDES: dict[str, dict[str, Any]] = {
    "fast": {"width": 16, "erase": 0.0, "ramp": 10.0},
    "proxy": {"depth": 3, "width": 8, "batch_size": 64, "learning_rate": 0.1, "shift": 0.0},
    "cifar": {"depth": 3, "width": 16, "batch_size": 64, "learning_rate": 0.1, "drop_path": 0.1},
}
_FIELD_NAMES = tuple(field.name for field in fields(Recipe))

# The keys of a recipe in settings.json and training.json, in their stored order.
_ALWAYS_STORED_KEYS = (
    "preset",
    "width",
    "depth",
    "batch_size",
    "learning_rate",
    "weight_decay",
    "clip_norm",
    "auxiliary_weight",
    "drop_path",
    "label_smoothing",
    "shift",
    "crop",
    "colour_jitter",
    "stride",
    "optimizer",
    "erase",
    "ramp",
    "balanced",
)
# These keys are stored only if they are set, so that the checksums of recipes without them stay valid.
_OPTIONAL_KEYS = ("mixup", "resolution", "cut", "backbone_learning_rate")


def serialize_recipe(recipe: Recipe) -> dict[str, Any]:
    """Return `recipe` as the JSON object that settings.json and training.json store."""
    set_keys = [key for key in _OPTIONAL_KEYS if getattr(recipe, key) != getattr(Recipe, key)]
    return {key: getattr(recipe, key) for key in (*_ALWAYS_STORED_KEYS, *set_keys)}


def deserialize_recipe(stored: Mapping[str, Any]) -> Recipe:
    """Return the recipe that `serialize_recipe` wrote as `stored`.

    A key that an older format lacks gets its default. An unknown key raises `TypeError`.
    """
    for key in stored:
        if key not in _ALWAYS_STORED_KEYS + _OPTIONAL_KEYS:
            raise TypeError(f"unknown recipe key {key!r}")
    return Recipe(**stored)


def resolve_recipe(data: Dataset, recipe: str | Recipe, **changes: Any) -> Recipe:
    """Return `recipe` with those of `changes` that are not None applied to its fields.

    If `recipe` is the name of one of `RECIPES`, that recipe is first adapted to `data`.
    """
    unknown_names = sorted(changes.keys() - set(_FIELD_NAMES))
    if unknown_names:
        raise TypeError(
            f"unknown training option {unknown_names[0]!r}; the options are {', '.join(_FIELD_NAMES)}"
        )
    if isinstance(recipe, str):
        recipe = _adapt_named_recipe(recipe, data, changes.get("resolution"))
    return _apply_changes(recipe, {name: value for name, value in changes.items() if value is not None})


def apply_trial_config(recipe: Recipe, config: Mapping[str, Any]) -> Recipe:
    """Return `recipe` with the fields that a trial's `config` sets. The key `lr` is an alias of `learning_rate`."""
    values = {"learning_rate" if key == "lr" else key: value for key, value in config.items()}
    return _apply_changes(recipe, {name: values[name] for name in _FIELD_NAMES if name in values})


def get_default_family(data: Dataset, has_gpu: bool) -> str:
    """Return "paper" if `data` is CIFAR and `has_gpu` is true, and "fast" otherwise.

    The paper's network sizes were designed for CIFAR, and would take months to train on a CPU.
    """
    if has_gpu and not data.backbone and data.name.lower() in ("cifar10", "cifar100"):
        return "paper"
    return "fast"


def get_family_recipes(family: str, data: Dataset, resolution: int | None = None) -> RecipePair:
    """Return the short and full recipes of `family`, adapted to `data` at `resolution`."""
    if family not in FAMILIES:
        raise ValueError(f"recipe must be {' or '.join(map(repr, FAMILIES))}, got {family!r}")

    def resolve(name: str, **changes: Any) -> Recipe:
        return resolve_recipe(data, name, resolution=resolution, **changes)

    if family == "fast":
        full_recipe = resolve("fast")
        short_width = full_recipe.width // 2 if full_recipe.width else None
        return RecipePair(short=replace(full_recipe, width=short_width), full=full_recipe)
    # Large images need the stem that downsamples them.
    if (resolution or min(data.image_size)) >= LARGE_IMAGE_SIDE:
        return RecipePair(short=resolve("proxy", preset="mobile", width=24, depth=6), full=resolve("mobile"))
    return RecipePair(short=resolve("proxy"), full=resolve("cifar"))


def get_default_steps(data: Dataset, recipe: Recipe) -> StepCounts:
    """Return the default epochs of a short and of a full training on `data` with `recipe`."""
    if data.has_tiny_images:
        return StepCounts(short=3, full=30)
    if recipe.is_compact:
        return StepCounts(short=2, full=30)
    return StepCounts(short=20, full=600)


def get_default_stride(image_size: tuple[int, int]) -> int:
    """Return the largest stem stride that keeps both sides of `image_size` at `MIN_STEM_OUTPUT_SIDE` or more, or 1."""
    return max((stride for stride in STRIDES if min(image_size) >= MIN_STEM_OUTPUT_SIDE * stride), default=1)


def _adapt_named_recipe(name: str, data: Dataset, resolution: int | None) -> Recipe:
    """Return the recipe called `name`, adapted to the backbone of `data` and its images at `resolution`."""
    if name not in RECIPES:
        raise ValueError(f"unknown recipe {name!r}; use {' or '.join(RECIPES)}")
    if data.backbone:
        if name not in ("fast", *BACKBONE_PRESETS):
            raise ValueError("only the fast recipe takes a backbone; omit the recipe or the backbone")
        default_resolution, shapes_by_cut = next(iter(data.backbone.feature_shapes.items()))
        recipe = replace(
            RECIPES["head" if name == "fast" else name],
            resolution=default_resolution,
            cut=list_cuts(shapes_by_cut)[0],
        )
    elif data.has_tiny_images:
        recipe = replace(RECIPES[name], **_TINY_IMAGE_OVERRIDES.get(name, {}))
    else:
        recipe = RECIPES[name]
    if recipe.preset == "compact":
        recipe = replace(recipe, stride=get_default_stride(scale_image_size(data.image_size, resolution)))
    if recipe.is_compact and len(data.train) < SMALL_DATASET_SIZE:
        recipe = replace(recipe, batch_size=recipe.batch_size // 2)
    return recipe


def list_cuts(shapes_by_cut: Mapping[int, FeatureShape]) -> list[int]:
    """Return the cuts of a backbone, starting with the default: the deepest whose map leaves cells enough pixels."""
    return sorted(shapes_by_cut, key=lambda cut: (-min(*shapes_by_cut[cut].size, MIN_FEATURE_SIDE), -cut))


def _apply_changes(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """Return `recipe` with `changes`. A stride is specific to its preset, so changing the preset resets it."""
    if changes.get("preset", recipe.preset) != recipe.preset:
        recipe = replace(recipe, stride=None)
    return replace(recipe, **changes)
