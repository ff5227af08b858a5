"""The default recipe family, and the stored form of a recipe."""

from dataclasses import asdict, replace

import pytest

from divnas_tune.training import RECIPES, Recipe
from divnas_tune.training.recipes import deserialize_recipe, get_default_family, serialize_recipe


@pytest.mark.parametrize(
    ("dataset_name", "has_gpu", "expected_family"),
    [("CIFAR10", True, "paper"), ("CIFAR10", False, "fast"), ("digits", True, "fast")],
)
def test_the_paper_family_is_the_default_only_for_cifar_on_a_gpu(
    digits, dataset_name, has_gpu, expected_family
):
    assert get_default_family(replace(digits, name=dataset_name), has_gpu) == expected_family


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_round_trips_through_its_stored_form(name):
    assert deserialize_recipe(serialize_recipe(RECIPES[name])) == RECIPES[name]


def test_the_stored_form_has_every_field():
    recipe = replace(RECIPES["head"], mixup=0.1, resolution=64, cut=0, backbone_learning_rate=0.1)
    assert serialize_recipe(recipe) == asdict(recipe)


def test_missing_stored_keys_get_their_defaults():
    assert deserialize_recipe({"preset": "proxy"}) == Recipe(preset="proxy")


def test_an_unknown_stored_key_is_rejected():
    with pytest.raises(TypeError, match="unknown recipe key 'rate'"):
        deserialize_recipe({"preset": "proxy", "rate": 1})
