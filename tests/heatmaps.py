"""Reading the page's heatmaps back."""

import numpy as np
import pytest
from driver import expect

import kvdemo

NO_ATTENTION = 8  # a mask's cell in a layer without attention


def shares(table, length):
    """[layer, position]: the share of a layer's heads that hold each position. Without heads it is 0."""
    return np.array([np.mean([np.isin(range(length), head) for head in layer or [[]]], 0) for layer in table])


def drawn(visitor, lane, length):
    """The same, read back from the mask on the page."""
    z = np.array(visitor.heatmap(lane, "mask"), dtype=float)[:, :length]
    return z - np.where(z >= 2, 2 * (z // 2), 0)


def hover(visitor, plot, position, of, height=0.5):
    visitor[plot].scroll_into_view_if_needed()
    box = visitor[f"{plot} .nsewdrag"].bounding_box()
    visitor.page.mouse.move(box["x"] + box["width"] * (position + 0.5) / of, box["y"] + box["height"] * height)


def assert_shows(visitor, report, verdict="#verdict .kv-sentence"):
    """Answers, masks, sizes and the verdict."""
    assert visitor.answers() == [lane.text for lane in report.lanes]
    expect(visitor[verdict]).to_contain_text(kvdemo.verdict(report).text)
    for index, lane in enumerate(report.lanes):
        seen = len(report.context_ids) + len(report.question_ids) + len(lane.token_ids) - 1
        assert drawn(visitor, index, seen) == pytest.approx(shares(lane.final_kept, seen))
        shown = visitor[f"#lane-{index} .kv-size"].text_content()
        assert float(shown.removesuffix("%")) == pytest.approx(100 * lane.size, abs=0.5)
        expect(visitor[f"#lane-{index} .kv-bytes"]).to_contain_text(f"{lane.held_bytes / 1e3:.1f} kB")
