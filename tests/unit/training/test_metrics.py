"""The balanced accuracy and the balanced loss."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score
from torch.nn.functional import cross_entropy

from divnas_tune.training.metrics import compute_metrics

LABEL_ARRAYS = st.lists(st.integers(0, 4), min_size=2, max_size=200).map(np.array)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(labels=LABEL_ARRAYS, seed=st.integers(0, 99))
def test_the_balanced_accuracy_matches_scikit_learn(labels, seed):
    logits = torch.randn(len(labels), 6, generator=torch.Generator().manual_seed(seed))
    metrics = compute_metrics(logits, torch.from_numpy(labels))
    assert metrics["balanced_accuracy"] == pytest.approx(
        balanced_accuracy_score(labels, logits.argmax(dim=1))
    )


@pytest.mark.parametrize("image_count", [7, 144, 359, 1000])
def test_a_perfect_balanced_accuracy_is_exactly_1(image_count):
    labels = torch.arange(image_count) % 10
    assert compute_metrics(torch.eye(12)[labels], labels)["balanced_accuracy"] == 1


def test_the_balanced_loss_weights_the_present_classes_equally():
    logits = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([0, 0, 0, 2])
    expected_loss = (cross_entropy(logits[:3], labels[:3]) + cross_entropy(logits[3:], labels[3:])) / 2
    assert compute_metrics(logits, labels, is_balanced=True)["loss"] == pytest.approx(expected_loss.item())
