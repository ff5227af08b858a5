"""The stored form of a pixel range."""

import json

import pytest

from divnas_tune.training.data.pixel_range import (
    EIGHT_BIT,
    FLOATING_POINT,
    HIGH_BIT_DEPTH_INTEGER,
    PixelRange,
)


@pytest.mark.parametrize(
    ("pixel_range", "stored_json"),
    [
        (
            PixelRange(HIGH_BIT_DEPTH_INTEGER, {HIGH_BIT_DEPTH_INTEGER: 4095, EIGHT_BIT: 255}, (3.0, 4000.0)),
            '{"kind": "deep integer", "whites": {"deep integer": 4095, "8-bit": 255}, "range": [3.0, 4000.0]}',
        ),
        (
            PixelRange(FLOATING_POINT, {FLOATING_POINT: 1}, None),
            '{"kind": "floating-point", "whites": {"floating-point": 1}, "range": null}',
        ),
    ],
)
def test_a_pixel_range_round_trips_through_its_released_format(pixel_range, stored_json):
    assert json.dumps(pixel_range.to_dict()) == stored_json
    assert PixelRange.from_dict(json.loads(stored_json)) == pixel_range
