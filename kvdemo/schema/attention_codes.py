"""Attention travels and is saved as one byte: 0 is none at all, and 1 to 255 span some powers of ten up to 1."""

import numpy as np
from numpy.typing import NDArray

ATTENTION_DECADES = 6


def decode_attention(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    weights = 10 ** ((np.arange(256, dtype=np.float32) - 255) * (ATTENTION_DECADES / 254))
    weights[0] = 0
    return weights[codes]
