"""What a verdict calls each lane."""

from kvdemo.schema.lane import Lane


def lane_names(lanes: list[Lane]) -> list[str]:
    """Each lane's title, followed by the settings that tell it from others of its strategy."""
    names = [_name(lane, [other for other in lanes if other.title == lane.title]) for lane in lanes]
    return [name if names.count(name) == 1 else f"{name} (lane {index + 1})" for index, name in enumerate(names)]


def _name(lane: Lane, alike: list[Lane]) -> str:
    if len(alike) == 1:
        return lane.title
    others = [_settings(other) for other in alike]
    differing = [setting for setting in _settings(lane) if not all(setting in other for other in others)]
    return f"{lane.title} ({', '.join(differing)})" if differing else lane.title


def amount(lane: Lane) -> str:
    if lane.size is not None:
        return f"size {100 * lane.size:.3g}%"
    return f"budget {lane.budget}" if lane.ratio is None else f"{100 * lane.ratio:.3g}% removed"


def _settings(lane: Lane) -> list[str]:
    settings = []
    if lane.follows_ratio:
        settings.append(amount(lane))
    if lane.bits:
        settings.append(f"{lane.bits} bits")
    shown = {name: value for name, value in lane.options.items() if isinstance(value, int | float | str)}
    return settings + [f"{name} {value}" for name, value in shown.items() if name != "bits"]
