"""Tests of the rendered HTML report."""

import base64
import html
import re
import shutil
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from ray import tune
from ray.tune.search import ConcurrencyLimiter

from divnas_tune import DiverseMBestSearcher, Search, StateError, write_report
from divnas_tune.core.search import ShortResultWarning
from divnas_tune.report.diversity import compare_with_top_m_best
from divnas_tune.report.importance import compute_importance
from divnas_tune.report.rank_correlation import compute_rung_correlations
from search_spaces import (
    Choice,
    ConfigSpace,
    ModelSpace,
    NB101Space,
    NB201Space,
    Normal,
    Number,
    PNASSpace,
    Pool,
)
from tests.helpers import FIXTURE_DIRECTORY, compute_score, run_search, sample_cells

UNSAFE_STRING = "</td></script><img src=x onerror=\"document.title='ran'\">{{ 7*7 }} $\\bad$ 猫 \x07"
EMPTY_IMAGE = f"data:image/svg+xml;base64,{base64.b64encode(b'<svg/>').decode()}"
PNAS_SPACE = PNASSpace()


@pytest.fixture
def stub_figures(monkeypatch):
    """Replace every figure with an empty image, for tests of the text. Drawing takes most of a report's time."""
    monkeypatch.setattr("divnas_tune.report.sections.render_figure", lambda *arguments: EMPTY_IMAGE)


def render_page(source, directory, **options):
    """Return the report of `source`, after checking that it is self-contained and that its images are valid."""
    page = write_report(source, directory / "page.html", **options).read_text("utf-8")
    for encoded_image in re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page):
        assert ElementTree.fromstring(base64.b64decode(encoded_image)).tag.endswith("svg")
    assert not re.search(r'(src|href)="(?!data:)', page)
    return page


def extract_text(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


def extract_table_values(page, section_id):
    body = re.search(rf'<section id="{section_id}">.*?<tbody>(.*?)</tbody>', page, re.DOTALL)[1]
    return [re.findall(r'data-value="([^"]*)"', row) for row in body.split("</tr>")[:-1]]


def extract_table_rows(page):
    """Return the rows of the trial table as dicts from a column's title to its text."""
    section = re.search(r'<section id="trials">.*', page, re.DOTALL)[0]
    titles = re.findall(r"<th\b[^>]*><button>(.*?)</button>", section)
    rows = [re.findall(r"<td[^>]*>(.*?)</td>", row) for row in section.split("</tr>")[1:-1]]
    return [dict(zip(titles, row, strict=True)) for row in rows]


def extract_importance_names(page):
    return re.findall(r"<dt>([^<]+)</dt><dd><meter", page)


def execute_loading_code(page, **namespace):
    exec(html.unescape(re.search(r"<pre><code>(.*?)</code>", page, re.DOTALL)[1]), namespace)
    return namespace


def test_the_report_compares_the_promotions_with_top_m_best(tmp_path):
    cell_strings = ("sep3(0)+sep5(1)", "sep3(0)+sep7(1)", "max(0)+id(0)|avg(2)+id(2)")
    cells = list(map(PNAS_SPACE.parse, cell_strings))
    search = Search(Pool(cells), delta=1.0, steps=(1, 9), promotions=2)
    for cell, short_value in zip(cells, (0.9, 0.8, 0.7), strict=True):
        search.add_result(cell, short_value)
    run_search(search, lambda cell, steps: 0.95 if cell == cells[2] else 0.91)

    comparison = compare_with_top_m_best(search)
    assert comparison.promoted_cells == [cells[0], cells[2]]
    assert comparison.top_m_best_cells == cells[:2]
    assert comparison.shared_count == 1
    assert comparison.promoted_mean_distance > 1.0 > comparison.top_m_best_mean_distance
    page = render_page(search, tmp_path)
    for phrase in (
        "both select0.9100",
        "search selected0.9500",
        "would have missed",
        "ranked 3 of 3 at the first rung",
    ):
        assert phrase in extract_text(page)
    network = execute_loading_code(page)["network"]
    assert sum(parameter.numel() for parameter in network.parameters()) == cells[2].params()


@pytest.mark.usefixtures("stub_figures")
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((0.5, 0.7, 0.91), "0.9100"),
        ((10_000.1, 10_003.2, 10_009.3), "10009"),
        ((-92_316_368, -52_316_368, -12_316_368), "-12316368"),
        ((0.99991, 0.99993, 0.99997), "0.99997"),
    ],
)
def test_values_have_enough_digits_to_distinguish_them(tmp_path, values, expected):
    search = Search(PNAS_SPACE, steps=1, max_trials=3)
    for value in values:
        search.tell(search.ask(), value)
    assert f"<strong>{expected}</strong>" in render_page(search, tmp_path)


@pytest.mark.usefixtures("stub_figures")
def test_ties_are_not_reported_as_an_effect_of_diversity(tmp_path):
    search = Search(PNAS_SPACE, steps=(1, 3), max_trials=30, promotions=6)
    run_search(search, lambda cell, steps: 0.5)
    assert compare_with_top_m_best(search).shared_count == 6
    assert "ranked 1 of 24 at the first rung, tied with 23 others" in extract_text(
        render_page(search, tmp_path)
    )


DIMENSIONS = {
    "rate": Number(1e-4, 1, log=True),
    "kind": Choice(("plain", "extra")),
    "extra": Number(0, 1, when=("kind", 1)),
    "unused": Normal(0, 1),
}


def compute_loss(point, steps):
    """Return a loss whose variance is 64/45 from `rate`, 1/6 from `extra`, and 1/6 + 0.35² from `kind`."""
    loss = (np.log10(point.values["rate"]) + 2) ** 2
    if point.values["extra"] is not None:
        loss += 1.7 - 2 * point.values["extra"]
    return loss


@pytest.mark.usefixtures("stub_figures")
@pytest.mark.parametrize(
    ("options", "expected_sections"),
    [
        ({"steps": 1, "max_trials": 3}, ""),
        ({"steps": 1, "max_trials": 9}, "progress hyperparameters diversity"),
        ({"steps": (1, 3), "max_trials": 6, "promotions": 1}, "curves progress hyperparameters"),
        (
            {"steps": (1, 3), "max_trials": 16, "promotions": 5},
            "curves progress hyperparameters trust diversity",
        ),
    ],
)
def test_a_section_with_too_few_trials_is_omitted(tmp_path, options, expected_sections):
    search = Search(ConfigSpace(DIMENSIONS), mode="min", **options)
    run_search(search, compute_loss)
    page = render_page(search, tmp_path)
    assert re.findall(r'<section id="(\w+)"', page) == ["winner", *expected_sections.split(), "trials"]
    has_importances = options["max_trials"] > 10
    assert ("<meter" in page) == has_importances
    assert ("importances, from 10 results" in page) != has_importances


def test_importance_matches_the_analytic_indices_despite_convergence_and_a_diverged_trial(tmp_path):
    search = Search(ConfigSpace(DIMENSIONS), mode="min", steps=1, max_trials=60)
    run_search(search, lambda point, steps: None if len(search.results) == 20 else compute_loss(point, steps))
    importance = compute_importance(search, 0)
    expected_fractions = {"rate": 0.757, "kind": 0.154, "extra": 0.089, "unused": 0}
    assert importance.fractions == pytest.approx(expected_fractions, abs=0.1)
    assert importance.explained_variance > 0.8

    page = render_page(search, tmp_path)
    assert extract_importance_names(page) == list(importance.fractions)
    assert set(DIMENSIONS) <= set(re.findall(r'alt="(\w+)"', page))
    assert "too little" not in page

    search.add_result(search.space.complete_point({"rate": 0.9}, None, np.random.default_rng(0)), 1e300)
    assert next(iter(compute_importance(search, 0).fractions)) == "rate"


@pytest.mark.usefixtures("stub_figures")
def test_importance_for_a_noise_objective_has_a_warning(tmp_path):
    search = Search(ConfigSpace({"x": Number(0, 1)}), steps=1, max_trials=60)
    run_search(search)
    assert "too little to rely on" in render_page(search, tmp_path)


def test_the_cell_has_an_importance_in_a_joint_space():
    search = Search(ConfigSpace({"x": Number(0, 1)}, cells=PNAS_SPACE), steps=1, max_trials=40)
    run_search(search, lambda point, steps: compute_score(point.cell))
    assert compute_importance(search, 0).fractions[None] > 0.8


def test_the_choices_of_a_model_space_are_reported_as_hyperparameters(tmp_path):
    import torch

    def build_model(width, bias, extra_width):
        return torch.nn.Linear(3, width + extra_width, bias)

    choices = {"width": [2, 4, 8, 16, 32], "bias": [True, False], "extra_width": [0, 1]}
    space = ModelSpace(build_model, choices, example=torch.zeros(1, 3))
    search = Search(space, steps=1, max_trials=14)
    run_search(search, lambda cell, steps: cell.choices["width"])
    page = render_page(search, tmp_path)
    assert extract_importance_names(page)[0] == "width"
    assert execute_loading_code(page, space=space)["model"].out_features >= 32


@pytest.mark.usefixtures("stub_figures")
def test_each_choice_of_a_model_has_an_importance_and_a_name_beside_hyperparameters(tmp_path):
    import torch

    def build_model(width, block):
        return torch.nn.Linear(3, width + block.get("heads", 0))

    blocks = tune.choice([{"kind": "dense"}, {"kind": "attn", "heads": tune.choice([1, 2])}])
    cell_space = ModelSpace(
        build_model, {"width": [4, 8, 16, 32], "block": blocks}, example=torch.zeros(1, 3)
    )
    search = Search(ConfigSpace({"lr": Number(0, 1)}, cells=cell_space), steps=1, max_trials=20)
    run_search(search, lambda point, steps: point.cell.choices["width"] + point.values["lr"])
    search.save(tmp_path / "saved")

    page = render_page(tmp_path / "saved", tmp_path, space=cell_space)

    importance_names = extract_importance_names(page)
    assert importance_names[0] == "width"
    assert set(importance_names) == {"width", "lr", "block", "block[attn]/heads"}
    assert "block=attn, block[attn]/heads=" in page
    assert not re.search(r"#\d\b", extract_text(page))
    with pytest.raises(StateError, match=r"write_report\(\.\.\., space=space\)"):
        write_report(tmp_path / "saved", tmp_path / "page.html")


def test_a_search_with_max_steps_has_one_trial_for_each_configuration(tmp_path):
    search = Search(ConfigSpace(DIMENSIONS), mode="min", max_steps=8, continuation=True, max_trials=20)
    while job := search.ask():
        for step in range(job.resume_step + 1, job.steps + 1):
            value = compute_loss(job.cell, step) + 1 / step
            if not search.report(job, step, value):
                break
        search.tell(job, value)

    page = render_page(search, tmp_path)

    rows = extract_table_rows(page)
    assert len(search.jobs) > len(rows) == 20
    assert {(row["steps"] == "8", row["status"]) for row in rows} == {(True, "ok"), (False, "stopped")}
    assert "Finished: 20 trials ended, of which 0 failed and" in extract_text(page)
    assert "after 8 steps" in extract_text(page)
    assert '<section id="curves">' in page
    assert extract_importance_names(page)[0] == "rate"


@pytest.mark.usefixtures("stub_figures")
def test_a_stopped_full_training_is_neither_a_failure_nor_a_full_result(tmp_path):
    search = Search(PNAS_SPACE, steps=(2, 10), max_trials=4, promotions=1)
    while job := search.ask():
        search.tell(job, 0.9 if job.rung else 0.1 * job.id, step=min(job.steps, 6))

    with pytest.warns(ShortResultWarning):
        page = render_page(search, tmp_path)

    assert {"result": "0.9000", "steps": "6", "status": "stopped"}.items() < extract_table_rows(page)[
        -1
    ].items()
    assert "of which 0 failed and 1 stopped early" in extract_text(page)
    assert "0.2000 after 2 steps (no full training has succeeded)" in extract_text(page)


def test_trials_that_another_scheduler_stopped_show_their_steps(tmp_path):
    search = Search(ConfigSpace({"x": Number(0, 1)}), steps=1, max_trials=4)
    for step_count in (9, 1, 3, 9):
        job = search.ask()
        for step in range(1, step_count + 1):
            search.report(job, step, step + job.id / 10)
        search.tell(job, step_count + job.id / 10)

    page = render_page(search, tmp_path)

    assert [row["steps"] for row in extract_table_rows(page)] == ["9", "1", "3", "9"]
    assert "9.300 after 9 steps" in extract_text(page)
    assert "ended at different steps" in page
    assert '<section id="curves">' in page


@pytest.mark.parametrize(
    ("modes", "expected_direction"), [(("min", "max"), "Lower"), (("max", "min", "min"), "Higher")]
)
def test_a_multi_objective_report_lists_the_pareto_front(tmp_path, modes, expected_direction):
    objective_count = len(modes)

    def compute_size(point):
        return 1e6 * point.values["x"]

    def compute_objectives(point, steps):
        if len(search.results) == 2:
            return None
        return (compute_size(point) / 1e7, None, 7)[:objective_count]

    known = (None, compute_size, None)[:objective_count]
    space = ConfigSpace({"x": Number(0, 1)})
    search = Search(space, mode=modes, known=known, steps=(1, 4), max_trials=24, promotions=5)
    run_search(search, compute_objectives)
    search.save(tmp_path / "saved")

    page = render_page(
        tmp_path / "saved", tmp_path, metric=["loss", UNSAFE_STRING, "third"][:objective_count]
    )

    assert len(search.front) > 2
    assert extract_table_values(page, "front") == [list(map(str, result.values)) for result in search.front]
    assert extract_table_values(page, "trials")[0] == list(map(str, search.results[0].values))
    front_section = re.search(r'<section id="front">.*?</section>', page, re.DOTALL)[0]
    assert front_section.count("<figure>") == objective_count * (objective_count - 1) // 2
    assert "<img src=x" not in page
    assert page.count("<h3>Importance for") == 2  # The third objective is constant.
    assert extract_text(page).count(f"{expected_direction} loss is") == 1
    with pytest.raises(ValueError, match="as many names"):
        write_report(search, tmp_path / "page.html", metric="loss")


def test_writing_a_report_at_any_stage_does_not_affect_the_search(tmp_path):
    space = NB201Space()
    search = Search(space, steps=(1, 3, 9), budget=5)
    assert "No trial has succeeded yet" in render_page(search, tmp_path)
    run_search(search, max_jobs=2)
    text = extract_text(render_page(search, tmp_path))
    assert "1 unfinished" in text
    assert "1 step (no full training has succeeded yet)" in text
    run_search(search)
    control_search = Search(space, steps=(1, 3, 9), budget=5)
    run_search(control_search)
    assert search.results == control_search.results
    assert len(compute_rung_correlations(search)) == 2
    assert "Finished" in render_page(search, tmp_path)


class UnsafeCell:
    """A cell with markup in its string and in its operations. Its graph is a cycle if `node_count` is odd."""

    def __init__(self, node_count):
        self.node_count = node_count

    def __str__(self):
        return f"{self.node_count}{UNSAFE_STRING}"

    def graph(self):
        build_graph = nx.cycle_graph if self.node_count % 2 else nx.path_graph
        graph = build_graph(self.node_count, nx.DiGraph)
        nx.set_node_attributes(graph, UNSAFE_STRING[::-1], "op")
        return graph


def render_escaped_page(search, directory):
    """Return the report of `search` with markup as the metric's name, after checking that it is escaped."""
    page = render_page(search, directory, metric=UNSAFE_STRING)
    assert "<img src=x" not in page
    assert UNSAFE_STRING in html.unescape(page)
    return page


@pytest.mark.parametrize(
    ("space", "objective"),
    [
        (Pool(sample_cells(NB101Space(), 9)), lambda cell, steps: 0.5),
        (Pool([UnsafeCell(1), UnsafeCell(4)]), compute_score),
        (Pool([UnsafeCell(3)]), compute_score),
        (Pool([UnsafeCell(60)]), compute_score),
    ],
    ids=["constant-objective", "single-node", "cycle", "long-path"],
)
def test_the_loading_code_gives_the_best_cell_of_an_unusual_space(tmp_path, space, objective):
    search = Search(space, steps=(1, 4), max_trials=8)
    run_search(search, objective)
    page = render_escaped_page(search, tmp_path)
    assert execute_loading_code(page, space=space)["cell"] == search.best.cell


def test_markup_in_hyperparameters_and_extreme_values_are_rendered(tmp_path):
    space = ConfigSpace({UNSAFE_STRING: Choice((UNSAFE_STRING, None))}, cells=PNAS_SPACE)
    search = Search(space, steps=(1, 4), max_trials=8)
    run_search(search, lambda point, steps: (compute_score(point, steps) - 0.52) * 1e308)
    page = render_escaped_page(search, tmp_path)
    assert UNSAFE_STRING in execute_loading_code(page, space=space)["hyperparameters"]


@pytest.mark.usefixtures("stub_figures")
def test_a_searcher_and_its_experiment_directory_are_valid_sources(run_tune, tmp_path):
    searcher = DiverseMBestSearcher(metric="loss", mode="min", constraint=lambda config: config["x"] > 0.1)
    wrapped_searcher = ConcurrencyLimiter(searcher, 2)
    with pytest.raises(ValueError, match="no results yet"):
        write_report(wrapped_searcher, tmp_path / "page.html")
    run_tune(
        lambda config: {"loss": config["x"]},
        config={"x": tune.uniform(0, 1)},
        search_alg=wrapped_searcher,
        num_samples=4,
    )
    searcher_page = render_page(wrapped_searcher, tmp_path)
    assert execute_loading_code(searcher_page, searcher=searcher)["config"] == searcher.best.config
    directory_page = render_page(tmp_path / "run", tmp_path)
    assert "<dt>loss</dt>" in directory_page
    assert execute_loading_code(directory_page)["hyperparameters"] == searcher.best.config
    with pytest.raises(ValueError, match=r"such as .*run"):
        write_report(tmp_path, tmp_path / "page.html")
    with pytest.raises(TypeError, match="expected a Search"):
        write_report(searcher.results, tmp_path / "page.html")
    with pytest.raises(ValueError, match=r"end in \.html"):
        write_report(searcher, tmp_path / "run" / "search.jsonl")


@pytest.mark.usefixtures("stub_figures")
def test_a_version_1_journal_is_a_valid_source(tmp_path):
    assert "Top M-Best" in render_page(FIXTURE_DIRECTORY / "search-v1.jsonl", tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the path")
def test_a_table_of_ten_thousand_trials_works_in_a_browser_at_phone_width(tmp_path):
    search = Search(PNAS_SPACE, steps=(1, 9), max_trials=6)
    for cell in sample_cells(PNAS_SPACE, 9_994):
        search.add_result(cell, compute_score(cell))
    search.tell(search.ask(), None, error=UNSAFE_STRING * 3)
    run_search(search)
    values = [result.value for result in search.results if result.ok]
    path = write_report(search, tmp_path / "page.html", metric="accuracy")
    requested_urls = []
    console_messages = []
    with sync_playwright() as playwright:
        offline_arguments = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline_arguments)
        page = browser.new_page(viewport={"width": 360, "height": 740})
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("console", console_messages.append)
        page.on("pageerror", console_messages.append)
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        image_widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(image_widths) >= 5
        assert all(image_widths)

        rows = page.locator("tbody tr")
        for expected_value in (max(values), min(values)):
            page.get_by_role("button", name="accuracy").click()
            assert float(rows.first.locator("td").nth(1).get_attribute("data-value")) == expected_value
        page.get_by_role("button", name="Next").click()
        assert rows.count() == 25
        assert page.locator("output").inner_text() == "26 to 50 of 10000"
        page.get_by_role("searchbox").fill("failed")
        assert rows.count() == 1
        assert rows.locator("td.error").text_content() == UNSAFE_STRING * 3

        assert page.title().startswith("Search report")
        assert console_messages == []
        assert [url for url in requested_urls if not url.startswith("data:")] == [path.as_uri()]
        browser.close()


@pytest.mark.usefixtures("stub_figures")
@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("No such file: '/home/ann/my data/a.npz'", "No such file: '.../a.npz'"),
        ("cannot load /opt/lib/x.so (in C:\\Users\\ann\\y.dll)", "cannot load .../x.so (in .../y.dll)"),
        ("3/4 of s3://bucket/a/b and org/model", "3/4 of s3://bucket/a/b and org/model"),
    ],
)
def test_a_report_contains_no_absolute_path(tmp_path, message, expected):
    search = Search(PNAS_SPACE, steps=1, max_trials=2)
    search.tell(search.ask(), None, error=message)
    search.tell(search.ask(), 1.0, checkpoint=tmp_path / "trial" / "checkpoint_0")
    page = html.unescape(render_page(search, tmp_path))
    assert expected in page
    assert "checkpoint = 'trial/checkpoint_0'" in page


def test_a_choice_of_paths_is_shown_without_their_common_directory(tmp_path):
    space = ConfigSpace({"data": Choice(("/home/ann/a/train.npz", "/home/ann/b/train.npz"))})
    search = Search(space, steps=1)
    run_search(search, lambda point, steps: point.values["data"])
    page = render_page(search, tmp_path)
    assert ".../b/train.npz" in page
    assert "/home/ann" not in page
