"""What the lanes of one request are called."""

from collections.abc import Sequence

from kvdemo.schema.lane import Lane


def lane_names(lanes: Sequence[Lane], on_slider: bool = False) -> list[str]:
    """Each lane's title, or its label if that is another's too. `on_slider`, no name has the slider's amount."""
    titles = [lane.title for lane in lanes]
    labels = [lane.setting if on_slider and lane.movable else lane.label for lane in lanes]
    names = [title if titles.count(title) == 1 else label for title, label in zip(titles, labels, strict=True)]
    return [name if names.count(name) == 1 else f"{titles[at]} (lane {at + 1})" for at, name in enumerate(names)]
