"""Run an architecture search on Tune with your own training loop.

Each trial's config gets two keys. "cell" is a string that describes a small graph of operations, which
`build_network` stacks into a CNN. "steps" is the length of the training, which this loop counts in epochs.
"""

import torch
from ray import tune
from sklearn.datasets import load_digits

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, local_ray
from search_spaces import build_network

TRAINING_IMAGE_COUNT = 1400
BATCH_SIZE = 70


def train_network(config):
    """Train the architecture in `config` on the digits, and report the validation accuracy after each epoch."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    network = build_network(config["cell"], in_channels=1, width=4, depth=3)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for _ in range(config["steps"]):
        network.train()
        for batch in torch.randperm(TRAINING_IMAGE_COUNT).split(BATCH_SIZE):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
        network.eval()
        predictions = network(images[TRAINING_IMAGE_COUNT:]).argmax(dim=1)
        tune.report({"accuracy": (predictions == labels[TRAINING_IMAGE_COUNT:]).float().mean().item()})


searcher = DiverseMBestSearcher()  # Without a space, it searches the cells of PNAS (Liu et al., 2018).
# `local_ray` starts a Ray instance that only this machine can reach. Your usual `ray.init()` works too.
with local_ray():
    tune.run(
        train_network,
        search_alg=searcher,
        # Most trials train for 1 epoch. The most promising cells are trained again for 4 epochs, in new trials.
        scheduler=DiversePromotionScheduler(steps=(1, 4)),
        metric="accuracy",
        mode="max",
        num_samples=10,
        reuse_actors=True,
        verbose=0,
    )
print("Best:", searcher.best.cell, searcher.best.value)
