"""Rendering of the HTML report from its templates."""

import base64
import hashlib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from statistics import median_low
from typing import Any

import jinja2
from threadpoolctl import threadpool_limits

from divnas_tune.core.search import Search
from divnas_tune.report.class_metrics import build_class_table
from divnas_tune.report.context import ReportContext, build_report_context
from divnas_tune.report.rows import TrialRow, build_trial_rows
from divnas_tune.report.sections import SectionBuilder, TemplateVariables
from divnas_tune.report.trials import Trial, has_unequal_lengths, is_full_result, list_trials
from divnas_tune.utils.files import write_atomically
from search_spaces import ModelCell, Space
from search_spaces.config import get_cell

ROWS_PER_PAGE = 25
MAX_DISPLAYED_ERRORS = 10


def write_report(
    source: Any,
    path: str | os.PathLike[str],
    *,
    metric: str | Sequence[str] | None = None,
    space: Space | None = None,
) -> Path:
    """Write a self-contained HTML report about a finished or running search to `path`, and return that path.

    `source` is a `Search`, a searcher, a `ResultGrid`, a saved search, or the directory of a search or of a Tune
    experiment. `metric` names the objective, or each of several objectives, where `source` does not. `space` is the
    space of cells of a source on disk, if it is not a built-in one.
    """
    report_path = Path(path).expanduser()
    if report_path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"the report's file name must end in .html, got {report_path}")
    with threadpool_limits(1, user_api="blas"):  # The matrices are small, and trials may be running.
        page = _render_page(build_report_context(source, metric, space))
    report_path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(report_path, page.encode(errors="backslashreplace"))
    return report_path


def _render_page(context: ReportContext) -> str:
    search = context.search
    trials = list_trials(search)
    rows = build_trial_rows(search, trials, context.networks)
    variables = _build_asset_variables() | _build_summary_variables(context, trials, rows)
    if best_result := search.best:
        variables |= SectionBuilder(context, trials, rows, best_result).build_variables()
    return _create_environment(search).get_template("page.html").render(variables)


def _create_environment(search: Search) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formatters = [_create_value_formatter(search, index) for index in range(len(search.options.modes))]
    environment.filters.update(
        format_value=lambda value, objective_index=0: formatters[objective_index](value),
        format_integer="{:,}".format,
    )
    return environment


def _create_value_formatter(search: Search, objective_index: int) -> Callable[[float], str]:
    """Return a formatter with four significant digits, or one more than distinguish the best value from the median."""
    values = [result.values[objective_index] for result in search.results if result.ok] or [0.0]
    best_value = search.best.values[objective_index] if search.best else 0.0
    median_value = median_low(values)
    distinguishing_counts = (
        count for count in range(3, 12) if f"{best_value:.{count}g}" != f"{median_value:.{count}g}"
    )
    digit_count = 1 + next(distinguishing_counts, 3)

    def format_value(value: float) -> str:
        if 10 ** (digit_count - 1) <= abs(value) < 1e15:
            return f"{value:.0f}"
        return f"{value:#.{digit_count}g}".rstrip(".")

    return format_value


def _build_asset_variables() -> TemplateVariables:
    assets = files(__package__)
    script = assets.joinpath("table.js").read_text("utf-8")
    return {
        "style": assets.joinpath("style.css").read_text("utf-8"),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }


def _build_summary_variables(
    context: ReportContext, trials: list[Trial], rows: list[TrialRow]
) -> TemplateVariables:
    """Return the variables of the sections that need no successful trial."""
    search = context.search
    class_table = None
    if context.result and "confusion" in context.result:
        class_table = build_class_table(context.result["confusion"])
    candidate_noun = "cell"
    if search.jobs and isinstance(get_cell(search.jobs[0].cell), ModelCell | None):
        candidate_noun = "configuration"
    return {
        "context": context,
        "search": search,
        "steps": search.options.steps,
        "is_finished": search.finished or bool(context.result),
        "has_unequal_lengths": has_unequal_lengths(search) and not context.is_time_limited,
        "class_table": class_table,
        "candidate_noun": candidate_noun,
        "best_result": search.best,
        "omitted_sections": [],
        "trials": rows,
        "values_by_trial": {
            trial.number: trial.result.values for trial in trials if trial.result and trial.result.ok
        },
        "last_rung_trials": {
            trial.number for trial in trials if trial.jobs[-1].steps == search.options.steps[-1]
        },
        "full_training_count": sum(
            is_full_result(search, result) and not result.job.given for result in search.results
        ),
        "status_counts": Counter(row.status for row in rows),
        "nonempty_columns": {
            name for name in TrialRow._fields if any(getattr(row, name) is not None for row in rows)
        },
        "error_counts": Counter(row.error for row in rows if row.error).most_common(),
        "max_displayed_errors": MAX_DISPLAYED_ERRORS,
        "rows_per_page": ROWS_PER_PAGE,
    }
