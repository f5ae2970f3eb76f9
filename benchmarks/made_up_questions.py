"""Whether a sweep with no question ranks lanes and sizes as real questions do.

python benchmarks/made_up_questions.py xquad.en.json
"""

import itertools
import sys
from pathlib import Path

import evidence_rows
from scipy.stats import spearmanr

import kvdemo

LANES, RATIOS = ("auto", "kvzip", "snapkv", "kivi"), (0.75, 0.9, 0.97)

if __name__ == "__main__":
    model = kvdemo.load_model(kvdemo.Request.model)
    for title in evidence_rows.ARTICLES[:5]:
        rows = evidence_rows.articles(Path(sys.argv[1]), 12, [title])
        request = kvdemo.Request(context=rows[0]["context"], lanes=list(map(kvdemo.Lane, LANES)), max_new_tokens=16)
        made_up = kvdemo.sweep(request, model, ratios=RATIOS)
        real = kvdemo.sweep(request, model, ratios=RATIOS, questions=[row["question"] for row in rows])
        drifts = [(ours["drift"], theirs["drift"]) for ours, theirs in zip(made_up[1:], real[1:], strict=True)]
        agree = [(a[0] < b[0]) == (a[1] < b[1]) for a, b in itertools.combinations(drifts, 2)]
        print(f"{title}: Spearman {spearmanr(drifts).statistic:.2f}, {sum(agree)} of {len(agree)} pairs in one order")
        for ours, theirs in zip(made_up[1:], real[1:], strict=True):
            mark = " (recommended)" * (ours is made_up.best)
            print(f"  {ours['name']}: {ours['drift']:.4f} made up, {theirs['drift']:.4f} real{mark}", flush=True)
