"""The surrogates of PNAS (Liu et al., 2018): ensembles of five LSTMs or five MLPs over a cell's tokens."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor, nn

from divnas_tune.core.surrogates.outcome_transforms import compute_normal_scores, subsample_by_rank
from search_spaces import PNASCell
from search_spaces.graph import get_graph
from search_spaces.pnas.layout import OPERATIONS
from search_spaces.space import Cell

ENSEMBLE_SIZE = 5
HIDDEN_SIZE = 100
VOCABULARY_SIZE = 251
"""The number of input tokens, and also that of operation tokens."""
TRAINING_STEPS = 40
BATCH_SIZE = 48
LEARNING_RATE = 0.01
MAX_TRAINING_SAMPLES = 2048


class _BlockTokens(NamedTuple):
    """The tokens of a PNAS block, or of an edge and its two nodes in a cell that has no blocks."""

    first_input: int
    second_input: int
    first_operation: int
    second_operation: int


TOKENS_PER_BLOCK = len(_BlockTokens._fields)
_PADDING = _BlockTokens(0, 0, 0, 0)


def _tokenize_cell(cell: Cell) -> list[_BlockTokens]:
    if isinstance(cell, PNASCell):
        return [
            _BlockTokens(first_input, second_input, OPERATIONS.index(first_op), OPERATIONS.index(second_op))
            for (first_input, first_op), (second_input, second_op) in cell.blocks
        ]
    graph = get_graph(cell)
    node_hashes = [zlib.crc32(repr(node).encode()) for node in graph.nodes]
    if not graph.edges:
        return [_BlockTokens(0, 0, node_hashes[0], node_hashes[-1])]
    return [
        _BlockTokens(source, target, node_hashes[source], node_hashes[target])
        for source, target in graph.edges
    ]


def _tokenize_cells(cells: Sequence[Cell]) -> tuple[Tensor, Tensor]:
    """Return the padded tokens, with shape (cell_count, max_block_count, 4), and each cell's block count."""
    sequences = [_tokenize_cell(cell) for cell in cells]
    block_counts = [len(sequence) for sequence in sequences]
    max_block_count = max(block_counts)
    padded = np.array([sequence + [_PADDING] * (max_block_count - len(sequence)) for sequence in sequences])
    token_offsets = [0, 0, VOCABULARY_SIZE, VOCABULARY_SIZE]
    return torch.from_numpy(padded % VOCABULARY_SIZE + token_offsets), torch.tensor(block_counts)


@contextmanager
def _use_single_thread() -> Iterator[None]:
    """Limit torch to one thread. Trials occupy the other cores, and OpenMP is very slow when oversubscribed."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


class _EnsembleMember(nn.Module):
    """A token embedding, an LSTM or an MLP as `architecture` selects, and a sigmoid output."""

    def __init__(self, architecture: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(2 * VOCABULARY_SIZE, HIDDEN_SIZE)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        self.body: nn.Module
        if architecture == "lstm":
            self.body = nn.LSTM(HIDDEN_SIZE, HIDDEN_SIZE, batch_first=True)
        else:
            self.body = nn.Sequential(
                nn.Linear(TOKENS_PER_BLOCK * HIDDEN_SIZE, HIDDEN_SIZE),
                nn.ReLU(),
                nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE),
                nn.ReLU(),
            )
        self.output = nn.Linear(HIDDEN_SIZE, 1)

    def forward(self, tokens: Tensor, block_counts: Tensor) -> Tensor:
        """Return a score from 0 to 1 for each cell, given the `tokens` and `block_counts` of `_tokenize_cells`."""
        if isinstance(self.body, nn.LSTM):
            hidden_states, _ = self.body(self.embedding(tokens).flatten(1, 2))
            representation = hidden_states[torch.arange(len(tokens)), TOKENS_PER_BLOCK * block_counts - 1]
        else:
            mask = torch.arange(tokens.shape[1]) < block_counts[:, None]
            block_embeddings = self.embedding(tokens).flatten(2) * mask[..., None]
            representation = self.body(block_embeddings.sum(dim=1) / block_counts[:, None])
        return self.output(representation).squeeze(1).sigmoid()


class NeuralEnsemble:
    """A `Predictor` that averages five networks, each trained from scratch on four fifths of the results.

    The targets are the results' ranks, scaled to lie between 0 and 1, and the loss is the mean absolute error.
    """

    refit_growth = 0.5
    """Fitting takes seconds, so the search refits only when the result count has grown by this fraction."""

    def __init__(self, architecture: str, *, seed: int = 0) -> None:
        """Create an unfitted ensemble. `architecture` is "lstm" or "mlp", and `seed` seeds every fit."""
        self._architecture = architecture
        self._seed = seed
        self._members: list[_EnsembleMember] = []

    @_use_single_thread()
    def fit(self, cells: Sequence[Cell], scores: np.ndarray) -> None:
        """Replace the members with new ones that are trained on `cells` and their `scores`."""
        indices = subsample_by_rank(scores, MAX_TRAINING_SAMPLES)
        tokens, block_counts = _tokenize_cells([cells[index] for index in indices])
        targets = torch.from_numpy(ndtr(compute_normal_scores(scores))[indices]).float()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(self._seed % 2**32 + len(scores))
            folds = torch.randperm(len(indices)) % ENSEMBLE_SIZE
            self._members = [_EnsembleMember(self._architecture) for _ in range(ENSEMBLE_SIZE)]
            for held_out_fold, member in enumerate(self._members):
                if len(indices) < ENSEMBLE_SIZE:
                    training_indices = torch.arange(len(indices))
                else:
                    training_indices = torch.nonzero(folds != held_out_fold).squeeze(1)
                optimizer = torch.optim.Adam(member.parameters(), lr=LEARNING_RATE, fused=True)
                for _ in range(TRAINING_STEPS):
                    batch = training_indices[torch.randperm(len(training_indices))[:BATCH_SIZE]]
                    optimizer.zero_grad()
                    loss = (member(tokens[batch], block_counts[batch]) - targets[batch]).abs().mean()
                    loss.backward()
                    optimizer.step()

    @_use_single_thread()
    @torch.no_grad()
    def predict(self, cells: Sequence[Cell]) -> np.ndarray:
        """Return the members' mean prediction for each of `cells`."""
        tokens, block_counts = _tokenize_cells(cells)
        predictions = torch.stack([member(tokens, block_counts) for member in self._members])
        return predictions.mean(dim=0).double().numpy()
