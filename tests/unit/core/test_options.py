"""Validation of the keyword arguments of `Search`."""

import math
from dataclasses import fields

import pytest

from divnas_tune import Search
from divnas_tune.core.options import Options, SearchKeywords
from search_spaces import PNASSpace


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta": -0.1}, "delta must be 'auto' or a finite distance"),
        ({"delta": math.nan}, "delta must be"),
        ({"delta": "wide"}, "delta must be"),
        ({"steps": (20, 20)}, "must rise"),
        ({"steps": ()}, "must rise"),
        ({"steps": (0, 5)}, "whole number of 1 or more"),
        ({"budget": 0.5}, "at least 1"),
        ({"budget": 1, "steps": (6, 7, 8)}, "spent before a cell reaches the last rung"),
        ({"mode": "best"}, "'max' or 'min'"),
        ({"predictor": "forest"}, "predictor must be"),
        ({"max_params": 1000}, r"no cell meets max_params=1,000: the smallest found has [\d,]+ params"),
        ({"constraint": lambda cell: False}, "meets the constraint"),
    ],
)
def test_the_constructor_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        Search(PNASSpace(), **options)


def test_the_typed_keywords_list_every_public_option():
    public_names = {field.name for field in fields(Options)} - {"network_costs"}
    assert set(SearchKeywords.__annotations__) == public_names
