"""A space of cells as a Tune domain."""

from typing import Any

import numpy as np
from ray.tune.search import sample

from search_spaces import PNASSpace, Space


class Cells(sample.Domain):
    """The Tune domain whose values are the cell strings of `space`."""

    def __init__(self, space: Space) -> None:
        self.space = space

    def sample(self, config: Any = None, size: int = 1, random_state: Any = None) -> Any:
        """Return a random cell string, or a list of `size` of them. `config` is ignored.

        `random_state` is a seed, a NumPy generator, Tune's wrapper of one, or None for NumPy's global generator.
        """
        source = getattr(random_state, "rng", np.random if random_state is None else random_state)
        rng = np.random.default_rng(source if isinstance(source, int) else list(source.bytes(16)))
        cell_strings = [str(self.space.sample(rng)) for _ in range(size)]
        return cell_strings if size > 1 else cell_strings[0]

    def is_valid(self, value: Any) -> bool:
        """Return whether `value` is the string of a cell in the space."""
        try:
            self.space.parse(value)
        except ValueError, TypeError:
            return False
        return True

    @property
    def domain_str(self) -> str:
        """The description of this domain in Tune's messages."""
        return repr(self.space)


def cells(space: Space | None = None) -> Cells:
    """Return a Tune domain of the cell strings of `space`, by default `PNASSpace()`.

    Ray's random search can sample it too.
    """
    if space is not None and not isinstance(space, Space):
        raise TypeError(f"cells needs a search_spaces.Space, such as PNASSpace(), got {space!r}")
    return Cells(PNASSpace() if space is None else space)
