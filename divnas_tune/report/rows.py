"""A search's trials as table rows, for the report and for `trials.csv`."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from divnas_tune.core.constraints import get_cell_size
from divnas_tune.core.encoding.encoders import Candidate
from divnas_tune.core.jobs import Job, Result
from divnas_tune.core.search import Search
from divnas_tune.report.hyperparameters import Hyperparameters
from divnas_tune.report.trials import Trial, is_full_result
from search_spaces import ModelCell
from search_spaces.config import get_cell
from search_spaces.networks import compact

Networks = tuple[dict[str, Any], dict[str, Any]]
"""The keyword arguments of `network_cost` for the lower rungs, and those for the last rung."""
_QUOTED_DIRECTORY = r"""(?<=['"])(?:[A-Za-z]:|file://)?[/\\][^'"\n]*[/\\](?=[^'"\n]*['"])"""
_BARE_DIRECTORY = r"""(?<![^\s(\[{=,'"])(?:[A-Za-z]:|file://)?[/\\]+(?:[^\s/\\'"]+[/\\]+)+"""
_ABSOLUTE_DIRECTORY = re.compile(f"{_QUOTED_DIRECTORY}|{_BARE_DIRECTORY}")


class TrialRow(NamedTuple):
    """One trial in a table. The field names are columns of `trials.csv`."""

    trial: int
    cell: str
    steps: float
    value: float | None
    status: str
    """One of "ok", "failed", "stopped", "paused", "unfinished" and, for an external result, "given"."""
    level: int
    params: int | None
    seconds: float | None
    delta: float | None
    trust: float | None
    error: str | None


def shorten_paths(message: str) -> str:
    """Return `message` with each absolute path cut to its last component, for the files that users share."""
    return _ABSOLUTE_DIRECTORY.sub(".../", message)


def get_training_metrics(search: Search, job: Job) -> dict[str, Any]:
    """Return what the built-in trainable reported about the network and the result of `job` in `search`."""
    return search.notes.get(job.id, {}).get("trained", {})


def create_row_builder(
    search: Search, networks: Networks | None = None
) -> Callable[[Job | Result], TrialRow]:
    """Return a function that builds the row of a result of `search`, or of a job that has no result yet.

    `networks` determines the parameter counts, and defaults to the search's `network` option at every rung.
    """
    space = search.space
    hyperparameters = Hyperparameters(space)
    default_network = search.options.network or {}
    short_network, full_network = networks or (default_network, default_network)
    full_steps = search.options.steps[-1]
    # A trial of a compact preset chooses its macro-architecture, so only the trial knows its size.
    has_variable_width = networks is not None and full_network.get("preset") in compact.PRESETS

    def get_parameter_count(job: Job) -> int | None:
        if reported_count := get_training_metrics(search, job).get("params"):
            return reported_count
        if has_variable_width:
            return None
        return get_cell_size(space, job.cell, full_network if job.steps == full_steps else short_network)

    def build_row(event: Job | Result) -> TrialRow:
        job = event.job if isinstance(event, Result) else event
        result = event if isinstance(event, Result) else None
        return TrialRow(
            trial=job.id,
            cell=_format_candidate(hyperparameters, job.cell),
            steps=job.steps,
            value=result.value if result and result.ok else None,
            status=_get_status(result),
            level=job.level,
            params=get_parameter_count(job),
            seconds=_round_optional(result.seconds) if result else None,
            delta=_round_optional(job.delta),
            trust=_round_optional(job.trust),
            error=shorten_paths(result.error) if result and result.error else None,
        )

    return build_row


def build_trial_rows(search: Search, trials: list[Trial], networks: Networks | None) -> list[TrialRow]:
    """Return a row for each of `trials`, with its latest result and the steps that it reached.

    `networks` is as for `create_row_builder`.
    """
    build_row = create_row_builder(search, networks)
    short_status = "stopped" if search.finished else "paused"
    rows = []
    for trial in trials:
        result = trial.result
        row = build_row(result or trial.jobs[-1])._replace(trial=trial.number)
        if result:
            durations = [result.seconds for result in trial.results if result.seconds is not None]
            row = row._replace(
                steps=result.steps, seconds=_round_optional(sum(durations) if durations else None)
            )
            if trial.is_running:
                row = row._replace(status="unfinished")
            elif search.options.max_steps and row.status == "ok" and not is_full_result(search, result):
                row = row._replace(status=short_status)
        rows.append(row)
    return rows


def _get_status(result: Result | None) -> str:
    if result is None:
        return "unfinished"
    if result.error:
        return "failed"
    if result.is_stopped:
        return "stopped"
    return "given" if result.job.given else "ok"


def _format_candidate(hyperparameters: Hyperparameters, candidate: Candidate) -> str:
    cell = get_cell(candidate)
    parts = [] if cell is None or isinstance(cell, ModelCell) else [str(cell)]
    for name, value in hyperparameters.describe_candidate(candidate).items():
        parts.append(f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value!s}")
    return ", ".join(parts)


def _round_optional(value: float | None) -> float | None:
    return None if value is None else round(value, 3)
