"""What a verdict calls each lane."""

from kvdemo.schema.lane import Lane


def lane_names(lanes: list[Lane]) -> list[str]:
    """Each lane's title, or its label where the title is also another's."""
    titles = [lane.title for lane in lanes]
    names = [lane.title if titles.count(lane.title) == 1 else lane.label for lane in lanes]
    return [name if names.count(name) == 1 else f"{titles[at]} (lane {at + 1})" for at, name in enumerate(names)]
