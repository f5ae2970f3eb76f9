"""The colours of the maps, which are those of the page's light theme."""

import numpy as np
from numpy.typing import NDArray

KEPT_COLOURS = ("#e6e8ec", "#3b78dc")
ATTENTION_COLOURS = ("#fffaf3", "#fdc689", "#f68a33", "#d14e05", "#7a2604")
FAINTEST = -4  # the power of ten at which the scale of attention starts


def log_attention(weights: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.log10(np.maximum(weights, 10.0**FAINTEST))
