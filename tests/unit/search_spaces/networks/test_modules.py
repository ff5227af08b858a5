"""Drop-path regularization."""

import pytest
import torch

from search_spaces import PNASNET5, build_network
from search_spaces.networks.modules import apply_drop_path


def test_drop_path_zeroes_whole_examples_and_keeps_the_mean():
    torch.manual_seed(0)
    outputs = apply_drop_path(torch.ones(4000, 2, 2, 2), 0.25).flatten(1)
    assert (outputs == outputs[:, :1]).all()
    assert (outputs == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert outputs.mean() == pytest.approx(1, abs=0.04)


def test_a_network_applies_drop_path_only_in_training_mode():
    torch.manual_seed(0)
    network = build_network(PNASNET5, preset="proxy", width=4)
    network.drop_path = 0.5
    images = torch.randn(8, 3, 8, 8)
    assert not torch.equal(network(images), network(images))
    network.eval()
    assert torch.equal(network(images), network(images))
