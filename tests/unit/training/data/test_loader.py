"""Class-balanced sampling of training images."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from divnas_tune.training.data.loader import sample_balanced_indices

LABEL_ARRAYS = st.lists(st.integers(0, 4), min_size=2, max_size=200).map(np.array)


@given(labels=LABEL_ARRAYS, seed=st.integers(0, 99))
def test_balanced_sampling_draws_every_class_equally_often(labels, seed):
    indices = sample_balanced_indices(labels, 600, torch.Generator().manual_seed(seed)).numpy()
    present_classes = np.unique(labels)
    draw_counts = np.bincount(labels[indices], minlength=5)[present_classes]
    assert draw_counts == pytest.approx(600 / len(present_classes), abs=2)
