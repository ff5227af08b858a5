"""A space of hyperparameters."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from search_spaces import Choice, ConfigSpace, Normal, Number


@given(seed=st.integers(0, 2**32))
def test_samples_and_mutations_stay_inside_their_dimensions(seed):
    space = ConfigSpace(
        {
            "kind": Choice(("a", "b")),
            "rate": Number(1e-4, 1.0, log=True, when=("kind", 1)),
            "layers": Number(1, 4, integer=True),
            "fraction": Number(0.1, 0.7, step=0.2),
            "shift": Normal(0.0, 2.0, step=0.5),
        }
    )
    rng = np.random.default_rng(seed)
    parent = space.sample(rng)
    for point in (parent, space.mutate(parent, rng)):
        values = point.values
        if values["kind"] == 0:
            assert values["rate"] is None
        else:
            assert 1e-4 <= values["rate"] <= 1
        assert type(values["layers"]) is int
        assert 1 <= values["layers"] <= 4
        assert values["fraction"] in (0.1, 0.3, 0.5, 0.7)
        assert values["shift"] % 0.5 == 0
        assert space.parse(str(point)) == point
