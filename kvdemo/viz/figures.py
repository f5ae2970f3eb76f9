"""A report's masks and attention as Plotly figures: a heatmap for each lane."""

from html import escape
from typing import Any

import numpy as np
from numpy.typing import NDArray
from plotly import graph_objects as go
from plotly.subplots import make_subplots

from kvdemo.errors import RequestError, brief
from kvdemo.schema.report import Report
from kvdemo.verdicts.names import lane_names
from kvdemo.viz.scales import ATTENTION_COLOURS, FAINTEST, KEPT_COLOURS, log_attention


def mask_figure(report: Report, head: int | None = None, *, final: bool = False) -> go.Figure:
    """Layers against positions: the share of the heads that kept each token, or whether one `head` did."""
    maps = [_chosen(report.mask(lane, final), 1, head, "head") for lane in range(len(report.lanes))]
    scale = {"colorscale": KEPT_COLOURS, "cmin": 0, "cmax": 1, "colorbar": {"title": "Kept"}}
    return _figure(report, maps, "Layer", scale)


def attention_figure(report: Report, layer: int | None = None, head: int | None = None) -> go.Figure:
    """New tokens against positions, for one `layer` and `head` or as the mean over all."""
    weights = (_chosen(report.attention(lane), 1, layer, "layer") for lane in range(len(report.lanes)))
    maps = [log_attention(_chosen(weight, 1, head, "head")) for weight in weights]
    scale = {"colorscale": ATTENTION_COLOURS, "cmin": FAINTEST, "cmax": 0, "colorbar": {"title": "log₁₀ attention"}}
    return _figure(report, maps, "New token", scale)


def _chosen(array: NDArray[Any], axis: int, index: int | None, name: str) -> NDArray[np.float32]:
    if index is None:
        return array.mean(axis, dtype=np.float32)
    if array.shape[axis] == 1 and array.dtype != bool and index:
        raise RequestError(f"This report has the attention of only one {name}, or only the mean, as a saved one does.")
    if not (isinstance(index, int) and 0 <= index < array.shape[axis]):
        raise RequestError(f"{name} must be from 0 to {array.shape[axis] - 1}, not {brief(index)}.")
    return array.take(index, axis).astype(np.float32)


def _figure(report: Report, maps: list[NDArray[Any]], rows: str, scale: dict[str, Any]) -> go.Figure:
    """Plotly reads tags in its texts, so names and tokens are escaped."""
    names = [escape(name, quote=False) for name in lane_names(report.request.lanes)]
    figure = make_subplots(len(maps), 1, shared_xaxes=True, subplot_titles=names)
    for row, (lane, values) in enumerate(zip(report.lanes, maps, strict=True), 1):
        pieces = [*(report.prompt_pieces or [""] * len(report.context_ids + report.question_ids)), *lane.pieces]
        tokens = [[escape(piece, quote=False) for piece in pieces[: values.shape[1]]]] * len(values)
        hover = f"%{{text}}<br>Position %{{x}}, {rows.lower()} %{{y}}: %{{z:.2f}}<extra></extra>"
        figure.add_trace(go.Heatmap(z=values, text=tokens, coloraxis="coloraxis", hovertemplate=hover), row, 1)
    figure.update_yaxes(title=rows, autorange="reversed").update_xaxes(title="Position", row=len(maps))
    return figure.update_layout(coloraxis=scale, height=120 + 170 * len(maps), template="plotly_white")
