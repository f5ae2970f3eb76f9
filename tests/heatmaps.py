"""Reading the page's heatmaps back."""

import numpy as np
import pytest
from driver import expect

import kvdemo


def shares(table, length):
    """[layer, position]: the share of a layer's heads that hold each position."""
    return np.array([[np.isin(range(length), head) for head in layer] for layer in table]).mean(1)


def drawn(visitor, lane, length):
    """The same, read back from the mask on the page."""
    z = np.array(visitor.heatmap(lane, "mask"), dtype=float)[:, :length]
    return z - np.where(z >= 2, 2 * (z // 2), 0)


def hover(visitor, plot, position, of, height=0.5):
    visitor[plot].scroll_into_view_if_needed()
    box = visitor[f"{plot} .nsewdrag"].bounding_box()
    visitor.page.mouse.move(box["x"] + box["width"] * (position + 0.5) / of, box["y"] + box["height"] * height)


def assert_shows(visitor, report):
    """Answers, masks, sizes and the verdict."""
    assert visitor.answers() == [lane.text for lane in report.lanes]
    expect(visitor["#verdict .kv-sentence"]).to_contain_text(kvdemo.verdict(report).text)
    for index, lane in enumerate(report.lanes):
        seen = len(report.context_ids) + len(report.question_ids) + len(lane.token_ids) - 1
        assert drawn(visitor, index, seen) == pytest.approx(shares(lane.final_kept, seen))
        shown = visitor[f"#lane-{index} .kv-size"].text_content()
        assert float(shown.removesuffix("%")) == pytest.approx(100 * lane.size, abs=0.5)
        expect(visitor[f"#lane-{index} .kv-bytes"]).to_contain_text(f"{lane.held_bytes / 1e3:.1f} kB")
