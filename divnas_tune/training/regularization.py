"""The recipes of long trainings: stronger regularization from scratch, and the fine-tuning of a backbone."""

from dataclasses import replace

from divnas_tune.training.data.dataset import Dataset
from divnas_tune.training.recipes import Recipe

DECAY_EPOCHS = 6
"""Weight decay makes the weights a moving average of the updates, over this many epochs at the peak learning rate.

The best such timescale varies little with the size of the data set (Wang and Aitchison, 2024).
"""
MAX_WEIGHT_DECAY = 0.3
LEARNING_RATE_FACTOR = 1.5
COLOUR_JITTER = 0.3


def build_long_recipe(recipe: Recipe, data: Dataset, metric: str = "accuracy") -> Recipe:
    """Return `recipe`, which is "fast" or derived from it, for one long training on `data` that optimizes `metric`.

    From scratch, only photos gain from the stronger regularization. Simpler images lose accuracy by it.
    """
    if recipe.has_backbone:
        recipe = replace(recipe, backbone_learning_rate=0.0015, learning_rate=0.02, batch_size=32, erase=0.0)
        return replace(recipe, colour_jitter=COLOUR_JITTER) if data.may_be_photos else recipe
    if not data.may_be_photos:
        return recipe
    updates_per_epoch = max(len(data.train) / recipe.batch_size, 1)
    learning_rate = LEARNING_RATE_FACTOR * recipe.learning_rate
    weight_decay = 1 / (learning_rate * DECAY_EPOCHS * updates_per_epoch)
    return replace(
        recipe,
        learning_rate=learning_rate,
        weight_decay=max(recipe.weight_decay, min(weight_decay, MAX_WEIGHT_DECAY)),
        colour_jitter=COLOUR_JITTER,
        mixup=0.0 if metric == "loss" else 0.5,  # Blended labels make a model underconfident.
        erase=0.2,
    )
