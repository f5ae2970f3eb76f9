"""Scores for answers, and their uncertainty."""

import math
import re

Z_95 = 1.959964


def words(text: str) -> list[str]:
    """Lower-case words. Scripts written without spaces count by character."""
    return re.findall(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+", text.casefold())


def contains_answer(reply: str, answer: str) -> bool:
    """Whole words only, so that 72945 is not taken for 7294."""
    wanted, given = words(answer), words(reply)
    if not wanted:
        return answer in reply
    return any(given[start : start + len(wanted)] == wanted for start in range(len(given)))


def rouge_l(reply: str, reference: str) -> float:
    """F-measure of the longest common subsequence of words."""
    first, second = words(reply), words(reference)
    if not first or not second:
        return float(first == second)
    row = [0] * (len(second) + 1)
    for word in first:
        above, row = row, [0]
        for index, other in enumerate(second):
            row.append(above[index] + 1 if word == other else max(row[index], above[index + 1]))
    return 2 * row[-1] / (len(first) + len(second))


def wilson(right: int, total: int) -> tuple[float, float]:
    """The 95% Wilson interval of a proportion."""
    centre = right + Z_95**2 / 2
    spread = Z_95 * math.sqrt(right * (total - right) / total + Z_95**2 / 4)
    return max(0.0, (centre - spread) / (total + Z_95**2)), min(1.0, (centre + spread) / (total + Z_95**2))
