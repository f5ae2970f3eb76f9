"""PrefixKV budget files, in the authors' format: the share that each layer removes, layer 0 first."""

from kvdemo.errors import RequestError
from kvdemo.io.files import Source, read_bytes
from kvdemo.io.json import json_text, parse_values
from kvdemo.validation import convert


def parse_samples(text: str, name: object) -> list[list[float]]:
    """Read a budget file (one array) or a profiling log (one array per line, or an array of them)."""
    values = parse_values(text, name)
    if len(values) == 1 and isinstance(log := values[0], list) and log and all(isinstance(one, list) for one in log):
        values = log
    samples: list[list[float]] = [convert(value, list[float], str(name)) for value in values]
    for sample in samples:
        check_budgets(sample, name)
        if len(sample) != len(samples[0]):
            raise RequestError(f"{name} mixes budgets for {len(samples[0])} and {len(sample)} layers.")
    return samples


def check_budgets(ratios: list[float] | tuple[float, ...], name: object) -> None:
    if not ratios:
        raise RequestError(f"{name} is empty; it needs one ratio per layer.")
    for layer, ratio in enumerate(ratios):
        if not 0 <= ratio <= 1:
            raise RequestError(f"{name} gives layer {layer} the ratio {ratio:g}; ratios run from 0 to 1.")


def average(samples: list[list[float]]) -> list[float]:
    return [sum(layer) / len(samples) for layer in zip(*samples, strict=True)]


def read_budgets(path: Source) -> list[float]:
    return average(parse_samples(json_text(read_bytes(path), path), path))
