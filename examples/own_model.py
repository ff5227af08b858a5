"""Search the architecture of your own torch model, with the ask/tell interface and without Ray.

Write a function that builds the model, and list the options of its arguments. `ModelSpace` traces each candidate,
so the search can compare the models' graphs and sizes before it trains them.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

from divnas_tune import Search
from search_spaces import ModelSpace

TRAINING_IMAGE_COUNT = 1400
BATCH_SIZE = 128

digits = load_digits()
images = torch.tensor(digits.data / 16, dtype=torch.float32)
labels = torch.tensor(digits.target)


def build_model(depth, width, activation, dropout):
    """Return a perceptron with `depth` hidden layers of `width` units, each with `activation` and `dropout`."""
    model = nn.Sequential()
    in_features = images.shape[1]
    for _ in range(depth):
        model.extend([nn.Linear(in_features, width), activation(), nn.Dropout(dropout)])
        in_features = width
    return model.append(nn.Linear(in_features, 10))


def train_model(model, batch_count):
    """Train `model` on `batch_count` random batches, and return its validation accuracy."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in torch.randint(TRAINING_IMAGE_COUNT, (batch_count, BATCH_SIZE)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    model.eval()
    predictions = model(images[TRAINING_IMAGE_COUNT:]).argmax(dim=1)
    return (predictions == labels[TRAINING_IMAGE_COUNT:]).float().mean().item()


choices = {
    "depth": [1, 2, 3],
    "width": [16, 32, 64, 128],
    "activation": [nn.ReLU, nn.Tanh],
    "dropout": [0.0, 0.2],
}
space = ModelSpace(build_model, choices, example=images[:1])  # `example` is the input for tracing.

if __name__ == "__main__":
    # Many candidates get a short training of 30 steps, and the most promising get a full training of 300.
    # You define what a step is: here it is one batch. `budget` is the total compute, in full trainings.
    search = Search(space, steps=(30, 300), budget=5, max_params=10_000)
    while not search.finished:
        job = search.ask()
        model = space.build(job.cell)  # `job.cell` is the candidate: one value for each of `choices`.
        search.tell(job, train_model(model, job.steps))
    print("Best:", search.best.cell, search.best.value)
