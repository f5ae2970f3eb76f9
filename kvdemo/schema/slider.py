"""Where a request puts the page's slider, which moves all of its movable lanes at once."""

from dataclasses import dataclass

from kvdemo.schema.request import Request


@dataclass(frozen=True)
class SliderPlace:
    """It takes the ratio or the size of the first lane that it can move."""

    start: float | None  # None if it moves no lane
    end: float | None  # after the request's changes of ratio
    by_size: bool
    apart: list[int]  # the lanes that stand elsewhere, and must be pinned to stay there

    @classmethod
    def of(cls, request: Request) -> "SliderPlace":
        places = {at: (lane.slider, lane.size is not None) for at, lane in enumerate(request.lanes) if lane.movable}
        start, by_size = first = next(iter(places.values()), (None, False))
        if request.ratio_changes:  # which move them all
            return cls(start, request.ratio_changes[-1].ratio, by_size, [])
        return cls(start, start, by_size, [at for at, place in places.items() if place != first])
