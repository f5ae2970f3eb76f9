"""Rows on texts that are not prose: code, tables and logs. Each question asks for the rest of one line."""

import random
import subprocess
from collections.abc import Iterator
from pathlib import Path

from kvdemo.schema.rows import Row

RELEASE = "351d5de"  # the code is kvdemo's own, as it was then
MODULES = ("kvdemo/server/admission.py", "kvdemo/io/capped.py")
QUESTIONS, REPLY = 10, 14

_TOWNS = "Bergen Porto Ghent Turin Malmo Graz Leeds Nantes Brno Cork Split Tartu".split()
_GOODS = "kettle lamp ladder blanket drill saddle teapot mirror hammer basket".split()
_SERVICES = "auth billing search mailer gateway storage".split()
_EVENTS = ("timeout", "retry", "cache miss", "denied", "restarted", "disk full")

Line = tuple[str, str]  # its start, which no other line has, and the rest


def _code(path: str) -> tuple[str, list[Line]]:
    text = subprocess.check_output(["git", "show", f"{RELEASE}:{path}"], cwd=Path(__file__).parent, encoding="utf-8")
    words = [line.split() for line in text.splitlines() if '"""' not in line and "#" not in line]
    lines = [(" ".join(line[:-2]), " ".join(line[-2:])) for line in words if len(line) >= 4]
    return text, [(start, rest) for start, rest in lines if text.count(start) == 1 and 8 <= len(rest) <= 30]


def _table(draw: random.Random) -> tuple[str, list[Line]]:
    lines = [
        (f"| {order} |", f"{draw.choice(_TOWNS)} | {draw.choice(_GOODS)} | {draw.randint(10, 999)}")
        for order in draw.sample(range(1000, 10_000), 45)
    ]
    return "\n".join(["| order | town | item | price |", *(f"{start} {rest} |" for start, rest in lines)]), lines


def _log(draw: random.Random) -> tuple[str, list[Line]]:
    lines = [
        (
            f"09:{second // 60:02}:{second % 60:02} {draw.choice(('INFO', 'WARN', 'ERROR'))}",
            f"{draw.choice(_SERVICES)}: {draw.choice(_EVENTS)} after {draw.randint(10, 999)} ms",
        )
        for second in sorted(draw.sample(range(3600), 40))
    ]
    return "\n".join(map(" ".join, lines)), lines


def _asked(text: str, lines: list[Line]) -> Iterator[Row]:
    for at in sorted({(2 * number + 1) * len(lines) // (2 * QUESTIONS) for number in range(QUESTIONS)}):
        start, rest = lines[at]
        question = f"Copy the line above that starts with: {start}"
        yield {"context": text, "question": question, "answer_prefix": start, "answer": rest, "max_new_tokens": REPLY}


def kinds() -> dict[str, list[Row]]:
    """Two texts of each kind."""
    texts = {
        "code": list(map(_code, MODULES)),
        "tables": [_table(random.Random(seed)) for seed in (0, 1)],
        "logs": [_log(random.Random(seed)) for seed in (2, 3)],
    }
    return {kind: [row for text in found for row in _asked(*text)] for kind, found in texts.items()}
