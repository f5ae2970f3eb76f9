"""When the ratio changes: as the request scripts it, and as a person moves it."""

from kvdemo.engine.controls import Controls


class RatioSchedule:
    def __init__(self, scripted: dict[int, float], controls: Controls) -> None:
        self._controls = controls
        self.changes = dict(scripted)  # by new token: the script, and the moves that have taken effect
        self._slider: float | None = None  # the controls' ratio, when last read
        self._asked = -1

    def due(self, index: int) -> float | None:
        """The ratio to change to before new token `index`. Each token gets one answer, so that a report replays."""
        if index == self._asked:
            return None
        self._asked = index
        if (slider := self._controls.ratio) is not None and slider != self._slider:
            self._slider = slider
            return slider
        return self.changes.get(index)
