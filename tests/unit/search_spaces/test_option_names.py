"""The names of the options of a choice, and of the dimensions inside them."""

from functools import partial

import pytest
from ray import tune

from search_spaces import Choice, Number
from search_spaces.option_names import get_display_name, list_option_names
from search_spaces.template import ConfigTemplate

SIZE = tune.choice([2, 4])


def compile_dimensions(options):
    return ConfigTemplate({"block": tune.choice(options)}, None).space.dimensions


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [
        ([1, "a", None], [1, "a", None]),
        ([{"heads": SIZE, "kind": "attn"}, {"kind": "pool"}, None], ["attn", "pool", None]),
        ([{"norm": "ln", "op": "a", "n": SIZE}, {"norm": "ln", "op": "b", "n": [SIZE]}], ["a", "b"]),
        ([{"layer": dict, "size": SIZE}, {"layer": list}], ["dict", "list"]),
        ([("conv", SIZE), ("pool",)], ["conv", "pool"]),
        ([{"depth": 1, "width": SIZE}, {"heads": SIZE}], ["depth=1, width", "heads"]),
        ([[SIZE], [SIZE, SIZE]], ["1 item", "2 items"]),
        ([0, tune.uniform(0.1, 0.5), SIZE], [0, "0.1 to 0.5", "2 or 4"]),
        ([partial(abs), partial(max), abs], ["partial (option 1)", "partial (option 2)", "abs"]),
    ],
)
def test_each_option_has_a_distinct_readable_name(options, expected_names):
    assert list_option_names(compile_dimensions(options), "block") == expected_names


def test_a_nested_dimension_is_named_by_the_options_that_contain_it():
    inner_choice = tune.choice([{"kind": "local", "window": SIZE}, {"kind": "global"}])
    dimensions = compile_dimensions([{"kind": "pool"}, {"kind": "attn", "scope": inner_choice}])
    assert [get_display_name(dimensions, name) for name in dimensions] == [
        "block",
        "block[attn]/scope",
        "block[attn]/scope[local]/window",
    ]


def test_a_freely_named_conditional_dimension_keeps_its_name():
    dimensions = {"optimizer": Choice(("adam", "sgd")), "momentum": Number(0, 1, when=("optimizer", 1))}
    assert get_display_name(dimensions, "momentum") == "momentum"
    assert list_option_names(dimensions, "optimizer") == ["adam", "sgd"]
