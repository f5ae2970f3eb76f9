"""Attention travels and is saved as one byte, in which 0 is an entry that is not held.

The peak over heads is linear from 1 to 255. The mean is far fainter, and so spans some powers of ten up to 1.
"""

import numpy as np
from numpy.typing import NDArray

ATTENTION_DECADES = 6


def encode_mean(weights: NDArray[np.float32]) -> NDArray[np.uint8]:
    codes = np.log10(weights.clip(10.0**-ATTENTION_DECADES, 1)) * (254 / ATTENTION_DECADES) + 255.5
    return codes.astype(np.uint8)


def decode_mean(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    weights = 10 ** ((np.arange(256, dtype=np.float32) - 255) * (ATTENTION_DECADES / 254))
    weights[0] = 0
    return weights[codes]


def decode_peak(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    return (codes.astype(np.float32).clip(min=1) - 1) / 254
