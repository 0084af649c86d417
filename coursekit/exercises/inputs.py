"""Data for the checks of rank code."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

ELEMENT_BYTES = 4


def whole_numbers(seed: int, rank: int, *shape: int) -> NDArray[np.float32]:
    """One rank's values. Whole numbers add up exactly in any order, so results can be compared with ==."""
    return np.random.default_rng([seed, rank]).integers(1, 1000, shape).astype(np.float32)


def of_each_rank(seed: int, ranks: int, *shape: int) -> NDArray[np.float32]:
    """A row for each rank. A check draws these again for itself, and takes no rank's word for what it was given."""
    return np.array([whole_numbers(seed, rank, *shape) for rank in range(ranks)])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Weights that are made in the block are the same in every process. The learner's own generator is left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
