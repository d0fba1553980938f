"""The three everyday sets of docs/results.md, and the sample of each that a study uses."""

import json
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import kappa_lens as kl
from kappa_lens.data.questions import content_key
from kappa_lens.data.splits import assign_clusters

# Each set's source, and the split that is used.
SOURCES = {
    "arc-easy": ("hf:allenai/ai2_arc:ARC-Easy", "test"),
    "commonsenseqa": ("hf:tau/commonsense_qa", "validation"),
    "balanced-copa": ("hf:pkavumba/balanced-copa", "train"),
}
SIZES = {"train": 200, "validation": 100, "test": 410}  # some spare, as groups stay whole
_COPA_ASKS = {"cause": "What was the cause?", "effect": "What happened as a result?"}


def load(name: str, copies: Path | None = None) -> Sequence[kl.Question]:
    """Load a set from the hub, or from NAME.jsonl in a folder of copies."""
    if copies:
        return kl.load_questions(copies / f"{name}.jsonl")
    source, split = SOURCES[name]
    if name == "balanced-copa":
        return _load_copa(source.removeprefix("hf:"), split)
    return kl.load_questions(source, table=split)


def _load_copa(repository: str, split: str) -> list[kl.Question]:
    """Its rows have only the word "cause" or "effect" where the question would be."""
    import datasets

    return [
        kl.Question(
            f"{row['premise']} {_COPA_ASKS[row['question']]}",
            [row["choice1"], row["choice2"]],
            row["label"],
        )
        for row in datasets.load_dataset(repository, split=split)
    ]


def write_sample(questions: Sequence[kl.Question], file: Path) -> None:
    """Write a sample with its splits, which does not depend on the order of the source's rows.

    Questions with the same options form a group, as Balanced COPA's mirrored pairs do.
    """
    by_options = defaultdict(list)
    for question in sorted(questions, key=content_key):
        by_options[content_key(question)[1:]].append(question)
    groups = list(by_options.values())
    random.Random(0).shuffle(groups)

    sample: list[tuple[int, kl.Question]] = []
    for number, group in enumerate(groups):
        if len(sample) < sum(SIZES.values()):
            sample += [(number, question) for question in group]
    splits = assign_clusters([number for number, _ in sample], dict(SIZES), seed=0)

    rows = (
        {
            "question": question.text,
            "options": question.options,
            "answer": chr(ord("A") + question.answer),
            "group": f"group-{number}",
            "split": split,
        }
        for (number, question), split in zip(sample, splits, strict=True)
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
