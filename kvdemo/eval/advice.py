"""An evaluation's verdict: what to use, what it saves, and at what cost."""

from typing import Any

from kvdemo.schema.rows import Row

TOLERANCE = 0.1  # the share of the full cache's score that may be lost
ALIKE = 1.1  # lanes within this factor of the least memory tie, as longer replies alone can make that much
FEW_CONTEXTS = 10  # with fewer, a bootstrap's intervals are too narrow


def advice(results: dict[str, Any], tolerance: float) -> dict[str, Any]:
    """`lane` is the smallest within `tolerance` of the full cache. `smaller` is the best of half its size."""
    full, *others = results["summary"]
    lanes = [row for row in others if row["held_share"] < 1 - 1e-9 and row["size"] < 1 - 1e-9]
    if not full["score"] or not lanes:
        why = (
            "No lane is smaller than the full cache."
            if full["score"]
            else "The full cache itself scores 0, so no loss can show. Compare the drift, or use a stronger model."
        )
        return {"lane": None, "smaller": None, "tolerance": tolerance, "text": f"There is no verdict. {why}"}
    best = _smallest(lanes, (1 - tolerance) * full["score"])
    below = [row for row in lanes if not best or row["held_share"] <= ALIKE * best["held_share"] / 2]
    smaller = _smallest(below, (1 - tolerance) * max((row["score"] for row in below), default=0))
    if best:
        saving = f"It saves {1 - best['held_share']:.0%} of the cache's memory"
        sentences = [f"Use {best['name']}. {saving}, and {_cost(best, results)}."]
        if best["change_low"] is None or -best["change_low"] > tolerance * full["score"]:
            these = "These texts" if "perplexity" in best else "These questions"
            sentences.append(
                f"{these} cannot rule out that it loses more than {tolerance:.0%} of the full cache's score."
            )
    else:
        sentences = [f"Keep the full cache: every smaller lane here loses more than {tolerance:.0%} of its score."]
    if smaller:
        lead = "To go much smaller, try" if best else "If you must compress, try"
        sentences.append(
            f"{lead} {smaller['name']}, which saves {1 - smaller['held_share']:.0%} and {_cost(smaller, results)}."
        )
    if (count := results["contexts"]) < FEW_CONTEXTS:
        sentences.append(f"This rests on {count} {'context' if count == 1 else 'contexts'}, too few to be sure.")
    lane, other = (row["lane"] if row else None for row in (best, smaller))
    return {"lane": lane, "smaller": other, "tolerance": tolerance, "text": " ".join(sentences)}


def _smallest(rows: list[Row], least_score: float) -> Row | None:
    """Of those that tie, the one that stays closest to the full cache: their scores differ mostly by luck."""
    passing = [row for row in rows if row["score"] >= least_score - 1e-9]
    tied = (row for row in passing if row["held_share"] <= ALIKE * min(other["held_share"] for other in passing))
    return min(tied, key=lambda row: (row["drift"], row["held_share"]), default=None)


def _cost(row: Row, results: dict[str, Any]) -> str:
    full = results["summary"][0]
    if results["only_right"] and results["metric"] == "Answers found":
        share = f"{row['accuracy']:.0%}, 95% interval {row['accuracy_low']:.0%} to {row['accuracy_high']:.0%}"
        return f"keeps {row['correct']} of the full cache's {row['cases']} right answers ({share})"
    if "perplexity" in row:
        return f"has a perplexity of {row['perplexity']:.2f} against the full cache's {full['perplexity']:.2f}"
    if "agreement" in row and "accuracy" not in row:
        return f"gives the full cache's very reply to {row['agreement']:.0%} of the questions"
    against = f"scores {100 * row['score']:.1f} against the full cache's {100 * full['score']:.1f}"
    return f"{against} ({points(row, 'change')}, p = {row['change_p']:.2g})"


def points(row: Row, name: str) -> str:
    """A difference of scores, with its interval if it has one."""
    change, low, high = (row[name + part] for part in ("", "_low", "_high"))
    return f"{100 * change:+.1f} points" + (
        "" if low is None else f", 95% interval {100 * low:+.1f} to {100 * high:+.1f}"
    )
