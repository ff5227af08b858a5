"""Running user code reproducibly without changing the global random state."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def seed_global_generators(seed: int, numpy_seed: int | None = None) -> Iterator[None]:
    """Seed Python's global generator with `seed` and NumPy's with `numpy_seed`, and restore both on exit.

    `numpy_seed` defaults to `seed`.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed if numpy_seed is None else numpy_seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
