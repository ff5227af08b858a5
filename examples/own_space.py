"""Define a search space for a model that is not a torch module: the hidden layers of scikit-learn's perceptron.

divnas-tune calls a candidate architecture a cell. A cell is any object with a `str` that identifies it and a
`graph()` by which the search measures its similarity to other cells. A `Space` samples and parses cells.
"""

import warnings
from dataclasses import dataclass

import networkx as nx
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

from divnas_tune import Search
from search_spaces import Space

TRAINING_IMAGE_COUNT = 1400


@dataclass(frozen=True)
class HiddenLayers:
    """A cell that lists the width of each hidden layer."""

    widths: tuple[int, ...]

    def __str__(self):
        return "-".join(map(str, self.widths))

    def graph(self):
        """Return the layers as a directed path. Every node needs an "op"; "channels" is optional."""
        hidden_nodes = [{"op": "dense", "channels": width} for width in self.widths]
        nodes = [{"op": "input"}, *hidden_nodes, {"op": "output"}]
        graph = nx.path_graph(len(nodes), nx.DiGraph)
        graph.add_nodes_from(enumerate(nodes))
        return graph


class PerceptronSpace(Space):
    """Perceptrons with one to four hidden layers."""

    def sample(self, rng):
        """Return a random cell, drawn with the NumPy generator `rng`."""
        depth = rng.integers(1, 5)
        return HiddenLayers(tuple(rng.choice([8, 16, 32, 64], depth).tolist()))

    def parse(self, text):
        """Return the cell whose `str` is `text`."""
        return HiddenLayers(tuple(map(int, text.split("-"))))


warnings.simplefilter("ignore", ConvergenceWarning)  # A short training stops before it converges.
images, labels = load_digits(return_X_y=True)

# Many cells get a short training of 4 epochs, and the most promising get a full training of 40.
# `budget` is the total compute, in full trainings.
search = Search(PerceptronSpace(), steps=(4, 40), budget=5)
while not search.finished:
    job = search.ask()
    model = MLPClassifier(job.cell.widths, max_iter=job.steps, random_state=0)
    model.fit(images[:TRAINING_IMAGE_COUNT], labels[:TRAINING_IMAGE_COUNT])
    accuracy = model.score(images[TRAINING_IMAGE_COUNT:], labels[TRAINING_IMAGE_COUNT:])
    search.tell(job, accuracy)
print("Best:", search.best.cell, search.best.value)
