"""Tests of the plots of the results against each hyperparameter."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from divnas_tune import Search
from divnas_tune.report.hyperparameters import Hyperparameters
from divnas_tune.report.slice_plots import SlicePlots
from search_spaces import Choice, ConfigSpace
from tests.helpers import run_search


def render_svg(labels, objective):
    """Return the SVG element of the plot for a search of all `labels`."""
    search = Search(ConfigSpace({"size": Choice(labels)}), steps=1, max_trials=len(labels))
    run_search(search, lambda point, steps: objective(labels[point.values["size"]]))
    image = SlicePlots(search, search.results, Hyperparameters(search.space), "accuracy").render_plot("size")
    return ElementTree.fromstring(base64.b64decode(image.partition(",")[2]))


def test_numeric_options_are_sorted_and_each_point_lies_at_its_option_and_its_value():
    svg = render_svg((128, 16, 64, 32), lambda size: size / 256)
    texts = {text.text: (float(text.get("x")), float(text.get("y"))) for text in svg.iterfind("{*}text")}
    option_positions = [texts[label][0] for label in ("16", "32", "64", "128")]
    assert option_positions == sorted(option_positions)
    points = np.array(
        sorted(tuple(map(float, pair)) for pair in re.findall(r"M(\S+) ([\d.]+)h0", svg[-1].get("d")))
    )
    assert points[:, 0] == pytest.approx(option_positions, abs=0.21 * np.diff(option_positions)[0])
    assert (np.diff(points[:, 1]) < 0).all()
    assert points[-1, 1] == pytest.approx(texts["0.5"][1], abs=4)


def test_long_option_names_are_rotated_and_stay_text():
    svg = render_svg(tuple(f"<b>option {index}</b>" for index in range(5)), len)
    rotated_texts = [text.text for text in svg.iterfind("{*}text[@transform]")]
    assert rotated_texts == [*(f"<b>option {index}</b>" for index in range(5)), "accuracy"]
