"""Measures which metric of a short training best ranks the full results, in the table of PNAS cells."""

from argparse import Namespace

import numpy as np
import pandas as pd

from benchmarks.common import print_table
from benchmarks.tasks import PNAS_TABLE_PATH
from divnas_tune.training.trial_spec import compute_short_score

DRAW_COUNT = 4000
CANDIDATE_COUNT = 40
PROMOTION_COUNT = 2


def _compute_signals(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """Return each ranking signal for the rows of `frame`. Higher is better."""
    return {
        "Validation accuracy": frame["short_accuracy"],
        "Validation loss": -frame["short_loss"],
        "Training loss, summed along the curve": -frame["short_train_loss"],
        "The search's score": frame["short_accuracy"].combine(frame["short_loss"], compute_short_score),
        "A full training": frame["full_accuracy"],
    }


def _compute_promotion_regret(signal: pd.Series, test_accuracies: pd.Series) -> float:
    """Return the mean test accuracy lost by promoting only the best random candidates according to `signal`."""
    permutations = np.random.default_rng(0).random((DRAW_COUNT, len(test_accuracies))).argsort(axis=1)
    candidate_rows = permutations[:, :CANDIDATE_COUNT]
    rankings = np.argsort(-signal.to_numpy()[candidate_rows], axis=1, kind="stable")
    ranked_accuracies = test_accuracies.to_numpy()[np.take_along_axis(candidate_rows, rankings, axis=1)]
    best_promoted_accuracies = ranked_accuracies[:, :PROMOTION_COUNT].max(axis=1)
    return float(np.mean(ranked_accuracies.max(axis=1) - best_promoted_accuracies))


def main(arguments: Namespace) -> None:
    """Print the rank correlations, the tie rate and the promotion regret of each signal."""
    frame = pd.read_csv(PNAS_TABLE_PATH, index_col="arch")
    first_seed_frame = frame[frame["seed"] == 0]
    second_seed_frame = frame[frame["seed"] == 1]
    test_accuracies = first_seed_frame["test_accuracy"]
    second_seed_signals = _compute_signals(second_seed_frame)
    rows = [
        [
            name,
            f"{signal.corr(test_accuracies, 'spearman'):.2f}",
            f"{signal.corr(second_seed_signals[name], 'spearman'):.2f}",
            f"{signal.duplicated(keep=False).mean():.0%}",
            f"{100 * _compute_promotion_regret(signal, test_accuracies):.2f}",
        ]
        for name, signal in _compute_signals(first_seed_frame).items()
    ]
    print(
        f"Rank correlations, over {len(first_seed_frame)} cells and {len(second_seed_frame)} second seeds\n"
    )
    print_table(["Signal", "With the full test accuracy", "With a second seed", "Tied", "Points lost"], rows)
