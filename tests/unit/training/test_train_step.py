"""The requirements of CUDA graph capture that a CPU can check."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from divnas_tune.training import train
from search_spaces import PNASNET5

HOST_SYNC_FUNCTIONS = ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy")


class ForbidHostSync(TorchFunctionMode):
    """Fails on any call that would copy a value from a GPU to the host."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in HOST_SYNC_FUNCTIONS
        return function(*args, **(kwargs or {}))


def get_state_addresses(training):
    tensors = [*training.model.state_dict().values(), *training._get_momentum_buffers().values()]
    return [tensor.data_ptr() for tensor in tensors]


@pytest.mark.parametrize("recipe", ["cifar", "fast"])
def test_an_update_neither_synchronizes_with_the_host_nor_reallocates_state(digits, recipe):
    """A CUDA graph cannot wait for a value, and it holds the addresses of its tensors."""
    training = train(PNASNET5, digits, recipe=recipe, device="cpu", shift=0.2, crop=0.5, colour_jitter=0.4)
    initial_addresses = get_state_addresses(training)
    images = torch.tensor(digits.train.images[:16])
    labels = torch.tensor(digits.train.labels[:16])
    with ForbidHostSync():
        training._train_step.update_schedules(0.5)
        training._train_step(images, labels)
    training.load_state(training.serialize_state())
    assert get_state_addresses(training) == initial_addresses
