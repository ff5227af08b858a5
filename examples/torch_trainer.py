"""Tune Ray Train's `TorchTrainer`: python torch_trainer.py [NUM_SAMPLES [MAX_EPOCHS]]

Each trial starts a Ray Train run, whose reports `TuneReportCallback` passes to Tune. Tune can only kill such a run,
not pause it, so this search has fixed rungs: each run trains for `config["steps"]` epochs and then ends by itself.
"""

import sys
import tempfile
from pathlib import Path

import torch
from ray import train, tune
from ray.train.torch import TorchTrainer, prepare_data_loader, prepare_model
from ray.tune.integration.ray_train import TuneReportCallback
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, local_ray, write_report


def train_on_worker(config):
    """Train a perceptron on the digits for `config["steps"]` epochs, and save a checkpoint after each."""
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    loader = prepare_data_loader(DataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=64))
    model = prepare_model(
        nn.Sequential(nn.Linear(64, config["width"]), nn.ReLU(), nn.Linear(config["width"], 10))
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    # With fixed rungs, a short training runs a whole schedule of its own.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config["steps"])
    for _ in range(config["steps"]):
        for batch_images, batch_labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch_images), batch_labels).backward()
            optimizer.step()
        schedule.step()
        with torch.no_grad(), tempfile.TemporaryDirectory() as directory:
            loss = nn.functional.cross_entropy(model(images[1400:]), labels[1400:]).item()
            torch.save(model.state_dict(), Path(directory, "model.pt"))
            train.report({"loss": loss}, checkpoint=train.Checkpoint.from_directory(directory))


def launch_training(config, storage_path):
    """Run Ray Train with `config`, as one trial."""
    run_name = f"train_{tune.get_context().get_trial_id()}"
    TorchTrainer(
        train_on_worker,
        train_loop_config=config,
        scaling_config=train.ScalingConfig(num_workers=1),
        run_config=train.RunConfig(
            name=run_name, storage_path=storage_path, callbacks=[TuneReportCallback()]
        ),
    ).fit()


def main(num_samples=6, max_epochs=10):
    storage_path = str(Path("runs").absolute())
    tuner = tune.Tuner(
        tune.with_parameters(launch_training, storage_path=storage_path),
        param_space={"width": tune.choice([32, 128]), "lr": tune.loguniform(1e-3, 0.1)},
        tune_config=tune.TuneConfig(
            search_alg=DiverseMBestSearcher(),
            scheduler=DiversePromotionScheduler(steps=(2, max_epochs), time_attr="training_iteration"),
            metric="loss",
            mode="min",
            num_samples=num_samples,
            max_concurrent_trials=1,  # Leave enough CPUs for the workers of each running trial.
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(storage_path=storage_path, verbose=0),
    )
    results = tuner.fit()
    best_result = results.get_best_result()
    print("Checkpoint:", best_result.metrics["checkpoint_path"])
    print("Best:", best_result.config, best_result.metrics["loss"])
    print("Report:", write_report(results, "runs/torch_trainer.html"))


if __name__ == "__main__":
    with local_ray():  # A Ray instance that only this machine can reach. Your usual `ray.init()` works too.
        main(*map(int, sys.argv[1:]))
