"""The colours of the maps, which are those of the page's light theme."""

import numpy as np
from numpy.typing import NDArray

KEPT_COLOURS = ("#dfe2e7", "#0072b2")
ATTENTION_COLOURS = ("#440154", "#3b528b", "#21918c", "#5ec962", "#fde725")
FAINTEST = -4  # the power of ten at which the scale of attention starts


def log_attention(weights: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.log10(np.maximum(weights, 10.0**FAINTEST))
