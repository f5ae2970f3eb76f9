"""How a report shows itself in a notebook. Its maps are pictures, so they stay when the notebook is saved."""

import base64
import contextlib
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

from kvdemo.errors import RequestError
from kvdemo.schema.report import Report
from kvdemo.templates import macros
from kvdemo.verdicts.judge import verdict
from kvdemo.viz.scales import ATTENTION_COLOURS, FAINTEST, KEPT_COLOURS, log_attention

WIDEST = 1024  # pixels; more positions are averaged


def show_reports_in_notebooks() -> None:
    Report.html_view = report_html


def report_html(report: Report) -> str:
    maps = [_maps(report, lane) for lane in range(len(report.lanes))]
    return str(macros("viz/notebook.html.jinja").report(report, verdict(report), maps))


def _maps(report: Report, lane: int) -> dict[str, str]:
    """A lane's pictures, by what they show."""
    maps = {"Entries kept": _png(report.mask(lane).mean(1), KEPT_COLOURS)}
    with contextlib.suppress(RequestError):  # there is no attention
        maps["Attention"] = _png(1 - log_attention(report.attention(lane).mean((1, 2))) / FAINTEST, ATTENTION_COLOURS)
    return maps


def _png(shares: NDArray[np.floating], colours: tuple[str, ...]) -> str:
    """In base64. The `shares` are [row, position], from 0 to 1."""
    if not shares.size:
        return ""
    stops, steps = np.array([ImageColor.getrgb(colour) for colour in colours]), np.linspace(0, 1, len(colours))
    pixels = np.stack([np.interp(shares, steps, channel) for channel in stops.T], 2).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((min(WIDEST, shares.shape[1]), len(shares)), Image.Resampling.BOX).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
