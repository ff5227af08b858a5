"""Export of a search's results as an Optuna study."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from divnas_tune.core.jobs import Result
from divnas_tune.core.search import get_search
from search_spaces import Choice, ConfigSpace, Normal, Space
from search_spaces.config import get_cell
from search_spaces.dimensions import Dimension


class _Parameter(NamedTuple):
    """A parameter of the exported study."""

    distribution: BaseDistribution
    values_by_job: dict[int, Any]
    """The value for each job id. A job in which the parameter is inactive has no entry."""


def to_study(search: Any, *, steps: int | None = None) -> optuna.Study:
    """Return the results of `search`, a `Search` or a searcher, as an in-memory study for Optuna's plots.

    Results of different rungs are not comparable, so the study holds only the rung `steps`, by default the first.
    """
    search = get_search(search)
    rung_index = search.options.get_rung_index(steps)
    results = [result for result in search.results if result.job.rung == rung_index]
    parameters = _build_parameters(search.space, results)
    study = optuna.create_study(
        directions=["maximize" if mode == "max" else "minimize" for mode in search.options.modes]
    )
    for result in results:
        study.add_trial(_build_trial(result, parameters))
    return study


def _build_trial(result: Result, parameters: dict[str, _Parameter]) -> FrozenTrial:
    params = {
        name: parameter.values_by_job[result.job.id]
        for name, parameter in parameters.items()
        if result.job.id in parameter.values_by_job
    }
    cell = get_cell(result.cell)
    trial = optuna.trial.create_trial(
        state=TrialState.COMPLETE if result.ok else TrialState.FAIL,
        values=list(result.values) if result.ok else None,
        params=params,
        distributions={name: parameters[name].distribution for name in params},
        user_attrs={} if cell is None else {"cell": str(cell)},
    )
    for name, value in result.constraints:
        trial.set_constraint(name, value)
    return trial


def _build_parameters(space: Space, results: Sequence[Result]) -> dict[str, _Parameter]:
    """Return the study's parameters by name. A cell is represented by its level and its size, which can be plotted."""
    parameters = {}
    if isinstance(space, ConfigSpace):
        for name, dimension in space.dimensions.items():
            values_by_job = {
                result.job.id: result.cell.values[name]
                for result in results
                if result.cell.values[name] is not None
            }
            parameters[name] = _convert_dimension(dimension, values_by_job)
    if results and get_cell(results[0].cell) is not None:
        levels = {result.job.id: result.job.level for result in results}
        parameters["cell_level"] = _Parameter(IntDistribution(1, space.levels), levels)
        sizes = {result.job.id: space.params(result.cell) or 0 for result in results}
        if all(sizes.values()):
            size_distribution = IntDistribution(min(sizes.values()), max(sizes.values()))
            parameters["cell_params"] = _Parameter(size_distribution, sizes)
    return parameters


def _convert_dimension(dimension: Dimension, values_by_job: dict[int, Any]) -> _Parameter:
    """Return the parameter for `dimension`. The `values_by_job` of a `Choice` are indices, which become labels."""
    if isinstance(dimension, Choice):
        labels = dimension.labels
        if len(set(labels)) < len(labels):
            labels = tuple(f"{index}: {label}" for index, label in enumerate(labels))
        labels_by_job = {job_id: labels[index] for job_id, index in values_by_job.items()}
        return _Parameter(CategoricalDistribution(labels), labels_by_job)
    distribution: BaseDistribution
    if isinstance(dimension, Normal):  # Optuna has no unbounded distribution, so the observed range is used.
        values = values_by_job.values()
        distribution = FloatDistribution(min(values, default=0), max(values, default=0))
    elif dimension.integer:
        distribution = IntDistribution(int(dimension.low), int(dimension.high), dimension.log)
    else:
        distribution = FloatDistribution(dimension.low, dimension.high, dimension.log)
    return _Parameter(distribution, values_by_job)
