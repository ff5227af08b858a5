"""Tunes one torch trainable on Ray, under `OptunaSearch` with ASHA and under this package's searcher and scheduler."""

import math
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch

from benchmarks.common import format_mean_and_error, get_seeds, print_table
from benchmarks.protocol import Curve, CurvePoint, interpolate_cost
from benchmarks.ray_session import TuneRunner, start_ray_session
from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler

MAX_EPOCHS = 25
TRAINING_IMAGE_COUNT = 2000
VALIDATION_IMAGE_COUNT = 1000
BASELINE_TRIAL_COUNT = 40
BUDGET_FRACTIONS = (1 / 3, 2 / 3)
"""The budgets of divnas-tune, as fractions of the epochs that the baseline ran."""
PARAM_SPACE = {
    "lr": tune.loguniform(1e-4, 1),
    "momentum": tune.uniform(0, 0.99),
    "weight_decay": tune.loguniform(1e-6, 1e-1),
    "width": tune.lograndint(4, 32),
    "dropout": tune.uniform(0, 0.7),
    "batch_size": tune.choice([32, 64, 128]),
}


class TuningResult(NamedTuple):
    """The result of one Tune experiment. Both methods are scored in the same way."""

    epoch_count: int
    """The total number of epochs of all trials, including any that were repeated."""
    seconds: float
    loss: float
    """The lowest validation loss after `MAX_EPOCHS` epochs."""


class _ReportCounter(tune.Callback):
    """Counts the reports of an experiment."""

    count = 0

    def on_trial_result(self, *arguments: Any, **info: Any) -> None:
        """Count one report."""
        self.count += 1


def train_network(config: dict[str, Any], images: np.ndarray, labels: np.ndarray, seed: int) -> None:
    """Train the CNN that `config` defines, and report its validation loss and a checkpoint after each epoch.

    The first `TRAINING_IMAGE_COUNT` of `images` and `labels` train it, and the others validate it. `seed` fixes the
    initial weights and the batch order.
    """
    import torch
    from torch import nn

    torch.manual_seed(seed)
    inputs, targets = torch.tensor(images), torch.tensor(labels)
    width = config["width"]
    model = nn.Sequential()
    for in_channels, out_channels in ((3, width), (width, 2 * width)):
        model.extend([nn.Conv2d(in_channels, out_channels, 3, 2, 1), nn.BatchNorm2d(out_channels), nn.ReLU()])
    model.extend(
        [nn.Flatten(), nn.Dropout(config["dropout"]), nn.Linear(2 * width * images[0, 0].size // 16, 10)]
    )
    optimizer = torch.optim.SGD(
        model.parameters(), config["lr"], config["momentum"], weight_decay=config["weight_decay"]
    )
    lr_scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, MAX_EPOCHS)
    components: list[Any] = [model, optimizer, lr_scheduler]
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as directory:
            for component, state in zip(components, torch.load(Path(directory, "state.pt")), strict=True):
                component.load_state_dict(state)
    for epoch in range(lr_scheduler.last_epoch + 1, MAX_EPOCHS + 1):
        torch.manual_seed(seed + epoch)
        model.train()
        for batch in torch.randperm(TRAINING_IMAGE_COUNT).split(config["batch_size"]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[batch]), targets[batch]).backward()
            optimizer.step()
        lr_scheduler.step()
        model.eval()
        with torch.no_grad(), tempfile.TemporaryDirectory() as directory:
            logits = model(inputs[TRAINING_IMAGE_COUNT:])
            loss = nn.functional.cross_entropy(logits, targets[TRAINING_IMAGE_COUNT:]).item()
            torch.save([component.state_dict() for component in components], Path(directory, "state.pt"))
            tune.report({"loss": loss, "epoch": epoch}, checkpoint=tune.Checkpoint.from_directory(directory))


def _load_images(path: str) -> dict[str, np.ndarray]:
    """Return the `images` and `labels` for `train_network`, a random subset of the file `path` at half the size."""
    with np.load(path) as arrays:
        indices = np.random.default_rng(0).permutation(len(arrays["labels"]))
        indices = indices[: TRAINING_IMAGE_COUNT + VALIDATION_IMAGE_COUNT]
        images = arrays["images"][indices].reshape(len(indices), 16, 2, 16, 2, 3).mean(axis=(2, 4))
        images = (images - images.mean()) / images.std()
        return {
            "images": images.transpose(0, 3, 1, 2).astype(np.float32),
            "labels": np.int64(arrays["labels"][indices]),
        }


def _run_experiment(run_tune: TuneRunner, trainable: Any, **options: Any) -> TuningResult:
    counter = _ReportCounter()
    start_time = time.monotonic()
    analysis = run_tune(
        trainable, config=PARAM_SPACE, max_concurrent_trials=2, callbacks=[counter], **options
    )
    seconds = time.monotonic() - start_time
    last_results = [trial.last_result for trial in analysis.trials]
    losses = [result["loss"] for result in last_results if result.get("epoch") == MAX_EPOCHS]
    return TuningResult(counter.count, seconds, np.nanmin(losses))


def _run_methods(run_tune: TuneRunner, arrays: dict[str, np.ndarray], seed: int) -> list[TuningResult]:
    """Return the result of the baseline, then that of divnas-tune at each of `BUDGET_FRACTIONS`."""
    trainable = tune.with_parameters(train_network, **arrays, seed=seed)
    results = [
        _run_experiment(
            run_tune,
            trainable,
            search_alg=OptunaSearch(seed=seed),
            scheduler=ASHAScheduler(max_t=MAX_EPOCHS, time_attr="epoch"),
            num_samples=BASELINE_TRIAL_COUNT,
        )
    ]
    for fraction in BUDGET_FRACTIONS:
        searcher = DiverseMBestSearcher(
            budget=max(1, fraction * results[0].epoch_count / MAX_EPOCHS), seed=seed
        )
        scheduler = DiversePromotionScheduler(max_t=MAX_EPOCHS, time_attr="epoch")
        results.append(
            _run_experiment(run_tune, trainable, search_alg=searcher, scheduler=scheduler, num_samples=-1)
        )
    return results


def _format_cost_fraction(curve: Curve, baseline: CurvePoint) -> str:
    """Return the fraction of the cost of `baseline` at which `curve` reaches its loss, or a bound on it."""
    required_cost = interpolate_cost(curve, baseline.regret)
    if math.isinf(required_cost):
        return f"more than {curve[-1].cost / baseline.cost:.0%}"
    if required_cost == curve[0].cost:
        return f"at most {required_cost / baseline.cost:.0%}"
    return f"{required_cost / baseline.cost:.0%}"


def main(arguments: Namespace) -> None:
    """Print the epochs, the seconds and the validation loss of each method, over `arguments.seeds` seeds."""
    arrays = _load_images(arguments.dataset)
    with start_ray_session() as run_tune:
        results = np.array([_run_methods(run_tune, arrays, seed) for seed in get_seeds(arguments)])
    method_names = ["OptunaSearch and ASHA"]
    method_names += [f"divnas-tune, {fraction:.0%} of its epochs" for fraction in BUDGET_FRACTIONS]
    epoch_counts, seconds, losses = results.mean(axis=0).T
    rows = [
        [
            name,
            f"{epoch_counts[index]:.0f}",
            f"{seconds[index]:.1f}",
            format_mean_and_error(results[:, index, 2]),
        ]
        for index, name in enumerate(method_names)
    ]
    print_table(["", "Epochs", "Seconds", "Validation loss"], rows)
    for unit, costs in (("epochs", epoch_counts), ("time", seconds)):
        baseline_point, *curve = map(CurvePoint, costs, losses, strict=True)
        print(
            f"divnas-tune reaches the baseline's loss in {_format_cost_fraction(curve, baseline_point)} of its {unit}."
        )
