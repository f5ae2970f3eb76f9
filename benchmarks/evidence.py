"""Ships finished evaluations as the evidence, and prints their tables for docs/results.md.

python benchmarks/evidence.py FOLDER...
"""

import json
import sys
from pathlib import Path

import kvdemo
from kvdemo.eval.advice import advice
from kvdemo.eval.output import chart
from kvdemo.server.page.evidence import shipped

ROOT = Path(__file__).parents[1]


def table(results):
    rows = sorted(results["summary"], key=lambda row: (-round(row["held_share"] * 8), -row["correct"], row["drift"]))
    return [
        "| Lane | Memory held | Right | Lost, gained | p against full | Drift |",
        "|---" * 6 + "|",
        *(
            f"| {row['name']} | {row['held_share']:.1%} | {row['correct']} | {row['lost']}, {row['gained']} "
            f"| {row['change_p']:.2g} | {row['drift']:.3f} |"
            for row in rows
        ),
    ]


def main(folders):
    for folder in folders:
        results = kvdemo.Results.load(folder).data
        results["verdict"] = advice(results, results["verdict"]["tolerance"])  # in today's words
        del results["answers"]  # they quote the data set
        path = ROOT / "kvdemo/data/evidence" / f"{results['model'].rpartition('/')[2]}.json"
        path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    (ROOT / "assets/evidence.svg").write_bytes(chart.rendered(shipped()[0], "svg"))
    for results in shipped():
        print(
            "\n{model}: {cases} of {questions} questions on {contexts} articles".format(**results),
            *table(results),
            sep="\n",
        )


if __name__ == "__main__":
    main(sys.argv[1:])
