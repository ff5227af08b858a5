"""The best result and the Pareto front of a Tune experiment, as Tune's own `Result` objects."""

import os
from dataclasses import dataclass

from ray.tune import Checkpoint, ExperimentAnalysis, Result, ResultGrid, Tuner

from divnas_tune.integration.ray.ranking import FRONT_INDEX_KEY


@dataclass(frozen=True)
class ExperimentResults:
    """The Pareto `front` of an experiment, best first by the first objective. With one objective it has one entry."""

    front: list[Result]

    @property
    def best(self) -> Result:
        """The best result, with its `config`, `metrics` and `checkpoint`."""
        return self.front[0]

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The last checkpoint of the best trial, or None if it saved none."""
        return self.best.checkpoint


def load_results(
    source: ResultGrid | ExperimentAnalysis | Tuner | str | os.PathLike[str],
) -> ExperimentResults:
    """Return the results that `DiverseMBestSearcher` chose in the experiment `source`.

    `source` is a `ResultGrid`, the analysis that `tune.run` returns, a fitted or restored `Tuner`, or the path or URI
    of the experiment's directory. Neither the search space nor a running Ray is needed.
    """
    if isinstance(source, str | os.PathLike):
        location = os.fspath(source)
        source = ExperimentAnalysis(
            location if "://" in location else os.path.abspath(os.path.expanduser(location))
        )
    if isinstance(source, ExperimentAnalysis):
        source = ResultGrid(source)
    elif isinstance(source, Tuner):
        source = source.get_results()
    if not isinstance(source, ResultGrid):
        raise TypeError(
            "load_results needs a ResultGrid, an ExperimentAnalysis, a Tuner or an experiment's directory, "
            f"got {type(source).__name__}"
        )
    results = [source[index] for index in range(len(source))]
    results_by_index = {(result.metrics or {}).get(FRONT_INDEX_KEY, -1): result for result in results}
    front = [results_by_index[index] for index in sorted(results_by_index) if index >= 0]
    if not front:
        raise ValueError(
            f"no trial in {source.experiment_path} is marked as a best result: either none succeeded, none improved "
            "on the warm start, or DiverseMBestSearcher did not run the experiment"
        )
    return ExperimentResults(front)
