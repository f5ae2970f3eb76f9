"""LongBench's tasks (arXiv:2308.14508). The metrics and the lengths are its own, and the instructions are ours."""

from typing import NamedTuple


class Task(NamedTuple):
    metric: str
    max_new_tokens: int
    instruction: str = ""  # follows the row's input


_BRIEFLY = "Answer from the text above, in as few words as you can."
_BRIEFLY_ZH = "请根据上文简短作答。"
TASKS = {
    **dict.fromkeys(("narrativeqa", "qasper"), Task("f1", 128, _BRIEFLY)),
    **dict.fromkeys(("hotpotqa", "2wikimqa", "musique"), Task("f1", 32, _BRIEFLY)),
    "multifieldqa_en": Task("f1", 64, _BRIEFLY),
    "multifieldqa_zh": Task("f1_zh", 64, _BRIEFLY_ZH),
    "dureader": Task("rouge_l_zh", 128, _BRIEFLY_ZH),
    **dict.fromkeys(("gov_report", "multi_news"), Task("rouge_l", 512, "Summarise the text above in one page.")),
    "qmsum": Task("rouge_l", 512, "Answer from the meeting above, in a few sentences."),
    "vcsum": Task("rouge_l_zh", 512, "请总结上面的会议。"),
    # Their contexts are worked examples, and their inputs end where the answer begins.
    **dict.fromkeys(("trec", "lsht"), Task("first_line_class", 64)),
    "triviaqa": Task("first_line_f1", 32),
    "samsum": Task("first_line_rouge_l", 128),
    "passage_count": Task("number", 32, "How many different paragraphs are above? Reply with the number alone."),
    "passage_retrieval_en": Task("number", 32, "Which paragraph above does this summarise? Reply with its number."),
    "passage_retrieval_zh": Task("number", 32, "这段摘要出自上面哪个段落？请只回答段落编号。"),
    **dict.fromkeys(("lcc", "repobench-p"), Task("code_similarity", 64, "Write the next line of this code.")),
}


def find(name: str) -> Task | None:
    """LongBench-E's tasks are scored as their namesakes are."""
    return TASKS.get(name.removesuffix("_e").removesuffix("-e"))
