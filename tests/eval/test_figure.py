"""`Results.figure`, on the evaluations that ship with the page."""

import io

import pypdf
import pytest
from matplotlib.text import Text

import kvdemo
from kvdemo.server.page.evidence import shipped

COLUMN = 3.3  # inches


def results(index):
    return kvdemo.Results(shipped()[index] | {"answers": []})


@pytest.mark.parametrize(
    ("index", "measures", "size"),
    [(0, "drift", (COLUMN, 2.8)), (2, ["score", "logprob_change"], (COLUMN, 4)), (3, ["score", "drift"], (6.9, 2.6))],
)
def test_a_figure_has_the_size_asked_for_and_nothing_in_it_is_cut_or_tiny(index, measures, size):
    figure, file = results(index).figure(measures, size=size), io.BytesIO()
    figure.savefig(file, format="pdf")
    [page] = pypdf.PdfReader(file).pages
    assert [float(page.mediabox.width), float(page.mediabox.height)] == pytest.approx([72 * side for side in size])
    assert "/Type3" not in [font["/Subtype"] for font in page["/Resources"]["/Font"].get_object().values()]
    figure.draw_without_rendering()
    drawn, [legend] = figure.get_tightbbox(), figure.legends
    assert min(drawn.x0, drawn.y0) >= 0 and drawn.x1 <= size[0] and drawn.y1 <= size[1]
    assert min(text.get_fontsize() for text in figure.findobj(Text) if text.get_text()) >= 7
    for axes in figure.axes:
        assert not axes.get_tightbbox().overlaps(legend.get_window_extent()) and axes.bbox.height > figure.dpi


def test_each_lane_stands_at_its_own_figures():
    rows = results(2)
    [axes] = rows.figure("logprob_change", "held_bytes").axes
    points = {
        tuple(point) for line in axes.lines if line.get_marker() not in ("_", "None") for point in line.get_xydata()
    }
    assert len(points) == len(rows) - 1
    for row in rows[1:]:
        assert pytest.approx((row["held_bytes"] / 1e6, row["logprob_change"])) in list(points)
    assert "Change in" in axes.get_ylabel() and "Megabytes" in axes.get_xlabel()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"measures": ["perplexity"]}, "Unknown measure 'perplexity'.*Choose from: accuracy"),
        ({"measures": []}, "measures"),
        ({"axis": "held"}, "Unknown axis 'held'"),
        ({"size": 3.3}, "size"),
        ({"size": (330, 250)}, "size"),
    ],
)
def test_a_figure_that_cannot_be_drawn_is_refused_in_words(arguments, message):
    with pytest.raises(kvdemo.RequestError, match=message):
        results(2).figure(**arguments)
