"""Tune a PyTorch Lightning model: python lightning_classifier.py [NUM_SAMPLES [MAX_EPOCHS]]

Only `search_alg` and `scheduler` differ from a script for `OptunaSearch` and `ASHAScheduler`.
"""

import sys
from pathlib import Path

import lightning
import torch
from ray import tune
from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, local_ray, write_report


class Classifier(lightning.LightningModule):
    """A perceptron with one hidden layer for the 8x8 digits."""

    def __init__(self, width, dropout, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10)
        )

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        # The schedule spans the full training, although most trials pause long before its end.
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


def train_classifier(config, max_epochs):
    """Train with `config` for `max_epochs`. After a pause, continue from the trial's checkpoint."""
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)
    train_loader = DataLoader(TensorDataset(images[:1400], labels[:1400]), batch_size=128, shuffle=True)
    validation_loader = DataLoader(TensorDataset(images[1400:], labels[1400:]), batch_size=512)
    trainer = lightning.Trainer(
        max_epochs=max_epochs,
        callbacks=[TuneReportCheckpointCallback()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    checkpoint = tune.get_checkpoint()
    checkpoint_file = Path(checkpoint.path, "checkpoint") if checkpoint else None
    trainer.fit(Classifier(**config), train_loader, validation_loader, ckpt_path=checkpoint_file)


def main(num_samples=40, max_epochs=16):
    tuner = tune.Tuner(
        tune.with_parameters(train_classifier, max_epochs=max_epochs),
        param_space={
            "width": tune.choice([32, 64, 128, 256]),
            "dropout": tune.uniform(0, 0.5),
            "lr": tune.loguniform(1e-4, 0.1),
        },
        tune_config=tune.TuneConfig(
            search_alg=DiverseMBestSearcher(),
            scheduler=DiversePromotionScheduler(max_t=max_epochs),
            metric="val_loss",
            mode="min",
            num_samples=num_samples,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(storage_path=Path("runs").absolute(), verbose=0),
    )
    results = tuner.fit()
    best_result = results.get_best_result()
    model = Classifier.load_from_checkpoint(Path(best_result.checkpoint.path, "checkpoint"))
    print("Best:", dict(model.hparams), best_result.metrics["val_loss"])
    print("Report:", write_report(results, "runs/lightning.html"))


if __name__ == "__main__":
    with local_ray():  # A Ray instance that only this machine can reach. Your usual `ray.init()` works too.
        main(*map(int, sys.argv[1:]))
