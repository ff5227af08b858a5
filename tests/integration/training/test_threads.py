"""The thread count on a busy machine."""

import os
import subprocess
import sys
from contextlib import ExitStack, closing
from itertools import count

import pytest
import torch

from divnas_tune.training.threads import limit_threads_to_free_cores
from tests.helpers import wait_until


@pytest.fixture
def excess_thread_count():
    original_count = torch.get_num_threads()
    torch.set_num_threads(os.cpu_count() + 1)
    yield os.cpu_count() + 1
    torch.set_num_threads(original_count)


def test_threads_are_limited_beside_a_busy_process_and_then_restored(excess_thread_count):
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(process.kill)
        items = stack.enter_context(closing(limit_threads_to_free_cores(count())))
        assert [next(items), next(items)] == [0, 1]
        wait_until(lambda: next(items) and torch.get_num_threads() <= max(os.cpu_count() - 1, 1))
    assert torch.get_num_threads() == excess_thread_count
