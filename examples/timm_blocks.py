"""Search networks of timm blocks for accuracy against latency: python timm_blocks.py [NUM_SAMPLES [MAX_EPOCHS]]

The architecture and the learning rate are searched together, and the result is a Pareto front.
"""

import sys
import tempfile
import timeit
from pathlib import Path

import torch
from ray import tune
from sklearn.datasets import load_digits
from timm.layers import ConvNormAct
from timm.models.convnext import ConvNeXtBlock
from timm.models.resnet import BasicBlock
from torch import nn

from divnas_tune import (
    DiverseMBestSearcher,
    DiversePromotionScheduler,
    cells,
    load_results,
    local_ray,
    write_report,
)
from search_spaces import ModelSpace


def build_model(**stages):
    """Return a classifier with a stage for each of `stages`, which halves the image and then repeats a block."""
    model = nn.Sequential()
    in_channels = 1
    for name, stage in stages.items():
        width, block = stage["width"], stage["block"]
        blocks = [
            BasicBlock(width, width)
            if block["kind"] == "basic"
            else ConvNeXtBlock(width, kernel_size=block["kernel"])
            for _ in range(stage["depth"])
        ]
        model.add_module(name, nn.Sequential(ConvNormAct(in_channels, width, 3, stride=2), *blocks))
        in_channels = width
    model.add_module("head", nn.Sequential(nn.Flatten(), nn.Linear(4 * in_channels, 10)))
    return model


stage_choices = {
    "block": tune.choice([{"kind": "basic"}, {"kind": "convnext", "kernel": tune.choice([3, 5])}]),
    "depth": [1, 2, 3],
    "width": [4, 8, 16, 32],
}
space = ModelSpace(
    build_model, {"stage1": stage_choices, "stage2": stage_choices}, example=torch.zeros(1, 1, 8, 8)
)


def train_model(config, max_epochs):
    """Train the model in `config` up to `max_epochs`. After a pause, continue from the trial's checkpoint."""
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8), torch.tensor(labels)
    model = space.build(config["model"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max_epochs)
    stateful_objects = (model, optimizer, schedule)
    if checkpoint := tune.get_checkpoint():
        for stateful_object, state in zip(
            stateful_objects, torch.load(Path(checkpoint.path, "state.pt")), strict=True
        ):
            stateful_object.load_state_dict(state)
    for _ in range(schedule.last_epoch, max_epochs):
        model.train()
        for batch in torch.randperm(1400).split(100):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
        model.eval()
        with torch.no_grad(), tempfile.TemporaryDirectory() as directory:
            accuracy = (model(images[1400:]).argmax(dim=1) == labels[1400:]).float().mean().item()
            latency_ms = 1000 * min(timeit.repeat(lambda: model(images[:1]), number=1, repeat=20))
            torch.save(
                [stateful_object.state_dict() for stateful_object in stateful_objects],
                Path(directory, "state.pt"),
            )
            tune.report(
                {"accuracy": accuracy, "latency_ms": latency_ms},
                checkpoint=tune.Checkpoint.from_directory(directory),
            )


def main(num_samples=40, max_epochs=8):
    tuner = tune.Tuner(
        tune.with_parameters(train_model, max_epochs=max_epochs),
        param_space={"model": cells(space), "lr": tune.loguniform(1e-3, 0.1)},
        tune_config=tune.TuneConfig(
            search_alg=DiverseMBestSearcher(metric=["accuracy", "latency_ms"], mode=["max", "min"]),
            scheduler=DiversePromotionScheduler(max_t=max_epochs),
            num_samples=num_samples,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(storage_path=Path("runs").absolute(), verbose=0),
    )
    results = tuner.fit()
    for result in load_results(results).front:
        print(
            f"accuracy {result.metrics['accuracy']:.3f} at {result.metrics['latency_ms']:.2f} ms:",
            result.config["model"],
        )
    print("Report:", write_report(results, "runs/timm.html", space=space))


if __name__ == "__main__":
    with local_ray():  # A Ray instance that only this machine can reach. Your usual `ray.init()` works too.
        main(*map(int, sys.argv[1:]))
