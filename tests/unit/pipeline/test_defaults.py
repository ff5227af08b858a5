"""The settings that a search request resolves to."""

from dataclasses import replace

import numpy as np
import pytest

from divnas_tune.pipeline.defaults import build_settings
from divnas_tune.pipeline.requests import SearchRequest
from divnas_tune.pipeline.time_allocation import allocate_time
from divnas_tune.training import train


@pytest.fixture(scope="module")
def cifar_like(digits):
    images = np.zeros((len(digits.train), 32, 32, 1))
    return replace(digits, name="cifar10", train=replace(digits.train, images=images))


def test_default_without_a_gpu_is_a_timed_search_of_cell_and_macro_architecture(cifar_like):
    settings = build_settings(SearchRequest(), cifar_like, has_gpu=False)
    assert settings.time_limit == 600
    assert settings.architecture_choices.keys() == {"size", "stride", "depth"}
    assert "conv3" in settings.create_cell_space().operations


def test_default_for_cifar_on_a_gpu_is_the_paper_recipe(cifar_like):
    settings = build_settings(SearchRequest(), cifar_like, has_gpu=True)
    assert settings.time_limit is None
    assert settings.search_options["steps"] == (20, 600)
    assert settings.search_options["max_trials"] == 400
    assert settings.full_recipe.preset == "cifar"
    assert settings == build_settings(SearchRequest(recipe_family="paper"), cifar_like, has_gpu=False)


def test_explicit_steps_are_epochs_despite_a_time_limit(cifar_like):
    settings = build_settings(SearchRequest(time_limit=3600, steps=[1, 8]), cifar_like, has_gpu=False)
    assert not settings.has_timed_trials


def test_size_prior_uses_the_parameter_count_after_width_scaling(digits):
    settings = replace(build_settings(SearchRequest(), digits, has_gpu=False), training_speed=1e10)
    trial_spec = allocate_time(settings, digits, 100, 2, None).settings.build_trial_spec(digits)
    default_space = settings.create_cell_space()
    scaled_space = settings.create_cell_space().sized_by(trial_spec.count_full_params)
    cheap_cell = scaled_space.parse("conv3(1)+id(1)")
    expensive_cell = scaled_space.parse("|".join(["sep7(0)+sep7(1)"] * 5))
    assert default_space.params(cheap_cell) < default_space.params(expensive_cell)
    assert scaled_space.get_prior_size(cheap_cell) > scaled_space.get_prior_size(expensive_cell)
    assert repr(scaled_space) == repr(default_space)
    recipe = trial_spec.build_recipe({"cell": expensive_cell, "full": True})
    training = train(expensive_cell, digits, steps=1, recipe=recipe)
    assert scaled_space.get_prior_size(expensive_cell) == training.model.params
