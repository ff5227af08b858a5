"""Computes the ID that names a training's checkpoint file.

The ID is the hash of a string, so that string is a stored format: if it changes, no existing checkpoint is found.
"""

import hashlib

from divnas_tune.training.recipes import Recipe, serialize_recipe

_ID_LENGTH = 24
# These recipe keys are always part of the string.
_REQUIRED_KEYS = (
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
)
# Any other key is part of the string only where it is stored, and differs from its value here. Checkpoints that were
# written before the key existed therefore keep their IDs.
_OPTIONAL_KEY_DEFAULTS = {"stride": None, "optimizer": "sgd", "erase": 0.0, "ramp": 0.0, "balanced": False}


def serialize_training_settings(
    *, cell: str, fingerprint: str, steps: int, recipe: Recipe, seed: int, is_timed: bool
) -> str:
    """Return the string that identifies a training of `cell` for `steps` with `recipe` and `seed`.

    `fingerprint` identifies the dataset. The string says whether the training `is_timed`, but omits its duration,
    because it may resume with more or less time.
    """
    stored_recipe = serialize_recipe(recipe)
    required_fields = ", ".join(f"{key}={stored_recipe[key]!r}" for key in _REQUIRED_KEYS)
    items = [repr(cell), repr(fingerprint), repr(steps), f"Recipe({required_fields})", repr(seed)]
    for key, value in stored_recipe.items():
        if key not in _REQUIRED_KEYS and value != _OPTIONAL_KEY_DEFAULTS.get(key):
            items.append(f"({key!r}, {value!r})")
    if is_timed:
        items.append("'timed'")
    return f"({', '.join(items)})"


def hash_training_settings(serialized_settings: str) -> str:
    """Return the checkpoint ID for `serialized_settings`, the result of `serialize_training_settings`."""
    return hashlib.sha256(serialized_settings.encode()).hexdigest()[:_ID_LENGTH]
