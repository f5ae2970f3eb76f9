"""Reading the page's heatmaps back."""

import numpy as np
import pytest
from driver import expect

import kvdemo
from kvdemo.verdicts.headline import headline

BLANK = -1  # a cell that no cache has


def shares(table, length):
    """[layer, position]: the share of a layer's heads that hold each position. Without heads it is 0."""
    return np.array([np.mean([np.isin(range(length), head) for head in layer or [[]]], 0) for layer in table])


def drawn(visitor, lane, length):
    """The same, read back from the mask on the page."""
    return np.array(visitor.heatmap(lane, "mask"), dtype=float)[:, :length].clip(0)


def hover(visitor, plot, position, of, height=0.5):
    visitor[plot].scroll_into_view_if_needed()
    expect(visitor[f"{plot} .kv-sketch:visible, {plot}.kv-outdated"]).to_have_count(0)  # Plotly has caught up
    box = visitor[f"{plot} .nsewdrag"].bounding_box()
    visitor.page.mouse.move(box["x"] + box["width"] * (position + 0.5) / of, box["y"] + box["height"] * height)


def sentence_of(report):
    verdict = kvdemo.verdict(report)
    return headline(report, verdict, [lane.name for lane in verdict.lanes])[0]


def assert_shows(visitor, report):
    """Answers, masks, memory and the verdict."""
    assert visitor.answers() == [lane.text for lane in report.lanes]
    expect(visitor["#verdict .kv-sentence"]).to_have_text(sentence_of(report))
    for index, lane in enumerate(report.lanes):
        seen = len(report.context_ids) + len(report.question_ids) + len(lane.token_ids) - 1
        assert drawn(visitor, index, seen) == pytest.approx(shares(lane.final_kept, seen))
        expect(visitor[f"#lane-{index} .kv-held"]).to_contain_text(f"{lane.held_bytes / 1e3:.1f} kB")
