"""How a report shows itself in a notebook. Its maps are pictures, so they stay when the notebook is saved."""

import base64
import contextlib
import io
from html import escape

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

from kvdemo.errors import RequestError
from kvdemo.schema.report import Report
from kvdemo.verdicts.judge import verdict
from kvdemo.viz.scales import ATTENTION_COLOURS, FAINTEST, KEPT_COLOURS, log_attention

WIDEST = 1024  # pixels; more positions are averaged
CELL = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'


def report_html(report: Report) -> str:
    judged, rows = verdict(report), []
    for index, (lane, own) in enumerate(zip(report.lanes, judged.lanes, strict=True)):
        maps = _picture(report.mask(index).mean(1), KEPT_COLOURS, "Entries kept")
        with contextlib.suppress(RequestError):  # there is no attention
            weights = log_attention(report.attention(index).mean((1, 2)))
            maps += _picture(1 - weights / FAINTEST, ATTENTION_COLOURS, "Attention")
        figures = ("" if value is None else f"{value:.3f}" for value in (own.held_share, lane.size, lane.drift))
        cells = [*map(escape, (own.name, own.outcome, *figures, lane.text)), maps]
        rows.append("".join(f"<td {CELL}>{cell}</td>" for cell in cells))
    columns = ("Lane", "Answer is", "Memory held", "Context's size", "Drift", "Answer", "Maps")
    head = "".join(f"<th {CELL}>{name}</th>" for name in columns)
    attention = (
        "The lower one has each new token's attention, darker for more."
        if report.view
        else "Run with attention=True to see the attention too."
    )
    return (
        f"<p><b>{escape(judged.text)}</b></p><table>{''.join(f'<tr>{row}</tr>' for row in (head, *rows))}</table>"
        f"<p>A map shows in blue what each layer kept, with the text running left to right. {attention}</p>"
        + (f"<p>{escape(report.precision_note)}</p>" if report.precision_note else "")
    )


def _picture(shares: NDArray[np.floating], colours: tuple[str, ...], name: str) -> str:
    """Of [row, position], from 0 to 1."""
    if not shares.size:
        return ""
    stops, steps = np.array([ImageColor.getrgb(colour) for colour in colours]), np.linspace(0, 1, len(colours))
    pixels = np.stack([np.interp(shares, steps, channel) for channel in stops.T], 2).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((min(WIDEST, shares.shape[1]), len(shares)), Image.Resampling.BOX).save(file, "PNG")
    style = "display:block;width:360px;max-width:none;height:60px;margin:2px 0;image-rendering:pixelated"
    return (
        f'<img alt="{name}" style="{style}" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">'
    )
