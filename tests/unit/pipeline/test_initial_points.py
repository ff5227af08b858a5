"""The configs that the command trains first."""

from divnas_tune.pipeline.defaults import build_settings
from divnas_tune.pipeline.requests import SearchRequest
from divnas_tune.pipeline.runner import RESIDUAL_CELLS, build_initial_points
from search_spaces import network_cost


def list_initial_recipes(dataset, **options):
    settings = build_settings(SearchRequest(**options), dataset, has_gpu=False)
    trial_spec = settings.build_trial_spec(dataset)
    return list(map(trial_spec.build_full_recipe, build_initial_points(settings, trial_spec)))


def test_smaller_sizes_are_tried_only_if_their_widths_differ(digits):
    recipes = list_initial_recipes(digits, trade_off="params")
    limited_recipes = list_initial_recipes(digits, trade_off="params", max_params=6000)
    assert len(set(recipes)) == len(recipes) > len(limited_recipes)
    assert [(recipe.width, recipe.stride) for recipe in limited_recipes] == [(4, 1), (4, 2)]


def test_the_residual_cell_is_skipped_if_its_narrowest_network_exceeds_the_limit(digits):
    shape = {"num_classes": 10, "image_size": 8, "in_channels": 1}
    min_params = network_cost(RESIDUAL_CELLS["pnas"], preset="compact", width=4, stride=1, **shape).params
    assert [recipe.width for recipe in list_initial_recipes(digits, max_params=min_params)] == [4]
    assert list_initial_recipes(digits, max_params=min_params - 1) == []
