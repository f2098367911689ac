"""The batch protocol that every runtime implements."""

from typing import Protocol

import numpy as np


class Runtime(Protocol):
    """Several threads may call one runtime at once."""

    label: str  # the backend and the precision
    worker_count: int  # how many concurrent calls keep the hardware busy
    batch_size: int  # the batch size that it runs fastest on, or that its export is fixed to

    def __call__(self, batch: np.ndarray, *parameters: np.ndarray) -> list[np.ndarray]:
        """The network's outputs, which the caller owns, for an NCHW batch and any further inputs.

        A float32 batch is the network's input as it is. A uint8 batch is divided by 255, and is read fastest as a
        transposed view of NHWC memory.
        """


def pad_batch(batch: np.ndarray, size: int | None) -> np.ndarray:
    """Repeat items up to an export's fixed batch `size`. None means that it takes any."""
    return batch if size in (None, len(batch)) else np.resize(batch, (size, *batch.shape[1:]))
