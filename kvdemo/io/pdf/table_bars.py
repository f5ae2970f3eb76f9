"""A page's text, with bars between the cells of any table that has an empty cell.

A PDF draws nothing for an empty cell, so the figures after it would seem to belong to other columns. Only spaces are
replaced here. The words keep their order, so little is lost if something else is taken for a table.
"""

import itertools
from typing import NamedTuple

from kvdemo.io.pdf.letters import Box, Letter, box_of, words_of

# A gap parts two cells if it is wider than both of these. The second is for type whose space is as wide as a letter.
_GUTTER_IN_HEIGHTS, _GUTTER_IN_LETTERS = 0.7, 1.5
_FEWEST_COLUMNS = 3


class _Cell(NamedTuple):
    text: str
    box: Box


class _Line(NamedTuple):
    text: str
    cells: list[_Cell]


Column = tuple[float, float]  # its left and right edges


def laid_out(letters: list[Letter]) -> str:
    groups = itertools.groupby((letter for letter in letters if letter.text), lambda letter: letter.text == "\n")
    lines = [_line(list(group)) for is_break, group in groups if not is_break]
    texts, at = [], 0
    while at < len(lines):
        table = _table_from(lines, at)
        texts += _barred(table) or [line.text for line in table]
        at += len(table)
    return "\n".join(texts)


def _line(letters: list[Letter]) -> _Line:
    cells: list[_Cell] = []
    for span in words_of(letters):
        text, box = "".join(letter.text for letter in letters[span]), box_of(letters[span])
        gutter = max(_GUTTER_IN_HEIGHTS * box.height, _GUTTER_IN_LETTERS * (box.right - box.left) / len(text))
        if cells and box.left - (last := cells[-1].box).right < gutter:
            merged = Box(
                min(last.left, box.left), min(last.low, box.low), max(last.right, box.right), max(last.top, box.top)
            )
            cells[-1] = _Cell(f"{cells[-1].text} {text}", merged)
        else:
            cells.append(_Cell(text, box))
    return _Line("".join(letter.text for letter in letters), cells)


def _table_from(lines: list[_Line], start: int) -> list[_Line]:
    """A line of several cells and those below it that keep to its columns. Any other line stands alone."""
    first = lines[start].cells
    if len(first) < _FEWEST_COLUMNS:
        return [lines[start]]
    columns, bottom, stop = _widened([], first), first[0].box.low, start + 1
    for at in range(start + 1, len(lines)):
        if not (cells := lines[at].cells):
            continue
        box = cells[0].box
        is_near = bottom - 3 * box.height < box.top < first[0].box.top + box.height
        taken = [_overlapped(columns, cell) for cell in cells]
        if not is_near or any(len(span) > 1 or (span and taken.count(span) > 1) for span in taken):
            break
        columns, bottom = _widened(columns, cells), min(bottom, box.low)
        if len(cells) > 1 or box.left > columns[0][1]:  # a short line at the margin may be the next paragraph
            stop = at + 1
    return lines[start:stop]


def _overlapped(columns: list[Column], cell: _Cell) -> list[int]:
    return [at for at, (left, right) in enumerate(columns) if left <= cell.box.right and cell.box.left <= right]


def _widened(columns: list[Column], cells: list[_Cell]) -> list[Column]:
    merged: list[Column] = []
    for left, right in sorted([*columns, *((cell.box.left, cell.box.right) for cell in cells)]):
        if merged and left <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(right, merged[-1][1])
        else:
            merged.append((left, right))
    return merged


def _columns(table: list[_Line]) -> list[Column]:
    """A heading at the left of its column may not overlap the figures at the right. Those two are one column."""
    columns = _widened([], [cell for line in table for cell in line.cells])
    headed = {_overlapped(columns, cell)[0] for cell in table[0].cells}
    filled = {_overlapped(columns, cell)[0] for line in table[1:] for cell in line.cells}
    for at in reversed(range(len(columns) - 1)):
        if at in headed - filled and at + 1 in filled - headed:
            columns[at : at + 2] = [(columns[at][0], columns[at + 1][1])]
    return columns


def _barred(table: list[_Line]) -> list[str]:
    """The table's rows, or none if its plain lines say as much."""
    if len(table) < 2:
        return []
    columns = _columns(table)
    rows: list[dict[int, str]] = []
    column, bottom = len(columns), 0.0
    for line in table:
        for cell in line.cells:
            before, column = column, _overlapped(columns, cell)[0]
            is_wrapped = column == before and any(map(str.isalpha, cell.text)) and (column > 0 or len(line.cells) == 1)
            if is_wrapped:
                rows[-1][column] += f" {cell.text}"
            elif column > before and cell.box.y > bottom:
                rows[-1][column] = cell.text
            else:
                rows.append({column: cell.text})
                bottom = cell.box.low
            bottom = min(bottom, cell.box.low)
    if not any(len(row) <= max(row) for row in rows) or sum(len(row) > 1 for row in rows) < 2:
        return []
    return [" ".join(" | ".join(row.get(at, "") for at in range(len(columns))).split()) for row in rows]
