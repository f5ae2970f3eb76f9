"""Makes the masks that the page's Methods tab shows: every built-in strategy on the first example.

python benchmarks/methods.py
"""

import base64
import json
from pathlib import Path

import numpy as np

import kvdemo
from kvdemo.schema.registry import available
from kvdemo.server.examples import read_examples

PATH = Path(__file__).parents[1] / "kvdemo/data/methods.json"
RATIO = 0.7
TOKENS_IN_A_CELL = 2


def map_of(model, strategy):
    """The share of each layer's heads that keep each stretch of the text, or else its error, in 255ths."""
    lane = kvdemo.Lane(strategy).at_ratio(RATIO)
    request = read_examples([model.name])[0].request.replace(lanes=[lane], max_new_tokens=1, drift=False)
    report = kvdemo.run(request, model, attention=True)
    shares, error = 255 * report.mask(0).mean(1), report.view["lanes"][0]["error"]
    cells = np.frombuffer(base64.b64decode(error), np.uint8).reshape(shares.shape) if error else shares
    columns = cells.shape[1] // TOKENS_IN_A_CELL
    pooled = cells[:, : columns * TOKENS_IN_A_CELL].reshape(len(cells), columns, -1).mean(2).round().astype(np.uint8)
    return pooled, bool(error)


def main():
    model, maps = kvdemo.load_model(kvdemo.Request.model, "cpu"), {}
    for strategy in available():
        cells, error = map_of(model, strategy)
        maps[strategy] = {"error": error, "cells": base64.b64encode(cells.tobytes()).decode()}
        print(strategy, flush=True)
    about = {"model": model.name.rpartition("/")[2], "tokens": TOKENS_IN_A_CELL * cells.shape[1], "ratio": RATIO}
    PATH.write_text(json.dumps(about | {"columns": cells.shape[1], "maps": maps}, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
