"""Construction of the acquisition function from a search's models and pending trials."""

from collections.abc import Sequence

import numpy as np

from divnas_tune.core.acquisition.functions import LogEHVI
from divnas_tune.core.encoding.encoders import Candidate
from divnas_tune.core.history import History
from divnas_tune.core.surrogates.model_set import ModelSet
from divnas_tune.core.surrogates.multi_fidelity import get_fitted_results

MAX_PENDING_TRIALS = 64
"""Only this many of the most recent pending trials are considered, which bounds the sampling time."""
PROHIBITIVE_LOG_COST = 1e3
"""The log cost of a probable failure or duplicate, which is then selected only if no other candidate remains."""


def build_log_ehvi(
    model_set: ModelSet,
    history: History,
    cells: Sequence[Candidate],
    rung_index: int,
    *,
    is_full_fidelity: bool = True,
    ucb_std_multiplier: float | None = None,
) -> LogEHVI:
    """Return the `LogEHVI` of training each of `cells` at the rung `rung_index`.

    Args:
        model_set: The models of the search.
        history: The history of the search, which holds the pending trials.
        cells: The candidates.
        rung_index: The rung at which the selected candidates will be trained.
        is_full_fidelity: Whether to improve the results at the last rung, or those at the first.
        ucb_std_multiplier: The argument of `LogEHVI`.
    """
    pending_rungs = history.rungs[rung_index:] if is_full_fidelity else history.rungs[rung_index:1]
    pending_cells = [job.cell for rung in pending_rungs for job in rung.running_jobs.values()]
    all_cells = [*cells, *pending_cells[-MAX_PENDING_TRIALS:]]
    models = model_set.fit()
    encoded = model_set.encode(all_cells)
    posteriors, observed_values = model_set.predict(all_cells, encoded, is_full_fidelity=is_full_fidelity)

    is_duplicate = models.duplicate_detector.predict_duplication(all_cells, encoded, rung_index)
    is_excluded = is_duplicate | models.feasibility_model.predict_failure(encoded)
    log_costs = np.where(is_excluded, PROHIBITIVE_LOG_COST, 0.0) + models.cost_model.predict_log_costs(
        encoded
    )
    if model_set.constraint_model.is_active:
        # Constrained expected improvement: over the feasible results, weighted by the probability of feasibility.
        fitted_results = get_fitted_results(history.rungs, is_full_fidelity)
        observed_values = observed_values[np.array([not result.violation for result in fitted_results], bool)]
        log_costs = log_costs - model_set.constraint_model.compute_log_weights(encoded)
    return LogEHVI(posteriors, observed_values, log_costs[: len(cells)], ucb_std_multiplier)
