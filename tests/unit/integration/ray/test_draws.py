"""The values of `sample_from`: their order of evaluation, and their persistence in promotions and resumes."""

import dataclasses
import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import tune

from divnas_tune import DiverseMBestSearcher
from divnas_tune.integration.ray.draws import decode_value, encode_value
from tests.helpers import run_searcher_without_ray

OBJECTIVE = {"metric": "loss", "mode": "min"}
HASHABLE_VALUES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)


@dataclasses.dataclass
class Schedule:
    warmup_steps: int


def test_a_user_supplied_draw_is_kept_in_a_promotion():
    space = {"low": tune.randint(1, 4), "inner": {"high": tune.sample_from(lambda config: -1)}}
    searcher = DiverseMBestSearcher(
        space, points_to_evaluate=[{"low": 3, "inner/high": 77}], steps=(1, 2), promotions=2, **OBJECTIVE
    )
    searcher.add_evaluated_point({"low": 2, "inner": {"high": 55}}, -55)
    configs = run_searcher_without_ray(searcher, lambda config: {"loss": -config["inner"]["high"]})
    assert configs[0] == {"low": 3, "inner": {"high": 77}, "steps": 1, "full": False}
    assert {config["inner"]["high"] for config in configs if config["full"]} == {55, 77}


@pytest.mark.parametrize(
    "read_dependency",
    [
        lambda config: config.get("late"),
        lambda config: config.get("nested").get("late"),
        lambda config: dict(config)["late"],
        lambda config: dict(config.items())["late"],
        lambda config: max(config["nested"].values()),
        lambda config: config["list"][-1],
        lambda config: sum(config["list"]),
        lambda spec: spec.config.nested.late,
    ],
)
def test_sample_from_sees_only_resolved_values(read_dependency):
    late_domain = tune.sample_from(lambda config: 5)
    space = {
        "early": tune.sample_from(read_dependency),
        "copy": tune.sample_from(lambda config: config["nested"]),
        "x": tune.uniform(0, 1),
        "late": late_domain,
        "nested": {"late": late_domain},
        "list": [0, late_domain],
    }
    config = DiverseMBestSearcher(space, **OBJECTIVE).suggest("trial")
    assert config["early"] == 5
    assert config["copy"] == {"late": 5}
    assert type(config["copy"]) is dict


@given(
    st.recursive(
        HASHABLE_VALUES | st.frozensets(st.integers()) | st.just(Path("a/b")),
        lambda children: (
            st.lists(children)
            | st.lists(children).map(tuple)
            | st.dictionaries(HASHABLE_VALUES | st.just("__type__"), children)
        ),
        max_leaves=8,
    )
)
def test_plain_data_round_trips_through_json(value):
    assert decode_value(json.loads(json.dumps(encode_value(value), allow_nan=False))) == value


@pytest.mark.parametrize(
    "draw_value",
    [
        lambda: tuple(np.random.default_rng().integers(1000, size=2).tolist()),
        lambda: np.random.default_rng().random(3).astype(np.float32),
        lambda: Schedule(random.randrange(10**9)),
        lambda: Schedule(np.random.randint(10**9)),
    ],
)
def test_a_resume_restores_a_draw(tmp_path, draw_value):
    def run_next_trial():
        space = {"x": tune.uniform(0, 1), "setting": tune.sample_from(lambda config: draw_value())}
        searcher = DiverseMBestSearcher(space, journal=tmp_path / "journal", **OBJECTIVE)
        run_searcher_without_ray(searcher, lambda config: {"loss": config["x"]}, max_trials=1)
        return [repr(result.config["setting"]) for result in searcher.results]

    [original_value] = run_next_trial()
    restored_value, new_value = run_next_trial()
    assert restored_value == original_value
    assert new_value != restored_value
