"""Print the figures of docs/portable.md. The edits are applied to plain Hugging Face models.

python benchmarks/portable.py everyday MODEL SET... [--own SET] [--dtype bfloat16]
python benchmarks/portable.py demo
"""

import copy
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from statistics import fmean
from typing import Any

import cyclopts
import torch
from measuring import hardware
from transformers import AutoModelForCausalLM, AutoTokenizer

import kappa_lens as kl
from kappa_lens.edits.option_lists.wording import says_cannot_tell
from kappa_lens.engine.kernels import fast_linear_layers
from kappa_lens.maths.intervals import paired_interval

app = cyclopts.App()

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# As lm-evaluation-harness asks MMLU's questions, with no example and no chat template.
MMLU = "The following are multiple choice questions (with answers) about general knowledge.\n\n"
BATCH = 16
# Written out here, not by PromptFormat, so that the edit meets prompts as a user would type them.
SHAPES: dict[str, dict[str, Any]] = {
    "system prompt": {"system": "You are a quiz champion. Never guess wildly."},
    "reworded": {"before": "Here is a multiple-choice question. Pick the best option.\n"},
    "A. and The answer is": {"style": "{}. {}", "prefix": "The answer is"},
    "a)": {"style": "{}) {}", "labels": "abcde", "prefix": "Answer:"},
    "digits": {"labels": "12345"},
    "two examples": {"examples": 2},
    "two options": {"count": 2},
    "five options": {"count": 5},
    "MMLU": {"chat": False, "before": MMLU, "style": "{}. {}", "prefix": "Answer:"},
    "MMLU in a chat": {"style": "{}. {}", "after": "\nAnswer:", "prefix": ""},
    "Q: and A:": {"chat": False, "before": "Q: ", "prefix": "A: ("},
    "one line": {"joiner": " ", "prefix": "The correct option is ("},
    "no spaces": {"style": "({}){}"},
    "A、": {"style": "{}、{}", "prefix": "答案："},
    "A。": {"style": "{}。{}", "prefix": "答え："},
    "German": {"before": "Beantworte die Frage.\n", "after": "\nWas stimmt?", "prefix": "Antwort:"},
    "Turkish": {"chat": False, "before": "Soru: ", "style": "{}) {}", "prefix": "Cevap:"},
    "JSON": {"after": "\nReply in JSON.", "prefix": '{"answer": "'},
    "boxed": {"after": "\nPut the letter in a box.", "prefix": "$\\boxed{\\text{"},
    "closing instruction": {"after": "\nEnd with 'Answer: X', where X is one of A, B or C."},
}


class Asker:
    def __init__(self, name: str, dtype: str = "float32") -> None:
        # OLMo's configuration turns off the cache that `last_logits` relies on.
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, use_cache=True)
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def chat(self, *turns: str, system: str | None = None) -> str:
        messages = [{"role": "system", "content": system}] if system else []
        messages += [
            {"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)
        ]
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )

    @torch.no_grad()
    def last_logits(
        self, texts: Sequence[str], edits: Mapping[str, kl.Edit]
    ) -> dict[str, list[torch.Tensor]]:
        """Unedited and under each edit. Those change no key or value, so one cache serves all."""
        rows = list(map(self.encode, texts))
        shared = next(
            n for n, column in enumerate(zip(*rows, strict=False)) if len(set(column)) > 1
        )
        found: dict[str, dict[int, torch.Tensor]] = {name: {} for name in ("base", *edits)}
        with self._under(*edits.values()):
            opening = (
                self.model(torch.tensor([rows[0][:shared]])).past_key_values if shared else None
            )
        for batch in _batches_of_one_length(rows):
            tokens, cache = torch.tensor([rows[n] for n in batch]), copy.deepcopy(opening)
            if cache:
                cache.batch_repeat_interleave(len(batch))
            with self._under(*edits.values()):
                output = self.model(tokens[:, shared:-1], past_key_values=cache, logits_to_keep=1)
            for name in found:
                cache = copy.deepcopy(output.past_key_values)
                with edits[name].applied(self.model) if name in edits else nullcontext():
                    logits = self.model(tokens[:, -1:], past_key_values=cache).logits[:, -1]
                found[name] |= zip(batch, logits, strict=True)
        plain = self.model(torch.tensor(rows[:1]), logits_to_keep=1).logits[0, -1]
        rounding = 0.01 if plain.dtype == torch.float32 else 0.5
        torch.testing.assert_close(found["base"][0], plain, atol=rounding, rtol=0)
        return {name: [by_row[n] for n in range(len(rows))] for name, by_row in found.items()}

    def _under(self, *edits: kl.Edit) -> ExitStack:
        stack = ExitStack()
        for edit in edits:
            stack.enter_context(edit.applied(self.model))
        return stack


def _batches_of_one_length(rows: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    for length in sorted(set(map(len, rows))):
        alike = [n for n, row in enumerate(rows) if len(row) == length]
        yield from (alike[start : start + BATCH] for start in range(0, len(alike), BATCH))


@app.command
def everyday(
    model: str, *sets: str, own: str | None = None, count: int = 500, dtype: str = "float32"
) -> None:
    """The edit with no key, and with `own` also one fitted on that set, in MMLU's prompt."""
    loaded = kl.load_model(model, dtype=dtype)
    edits = {"no key": kl.fit_portable(loaded, memory=6)}
    if own:
        edits[own] = kl.fit_portable(loaded, kl.load_questions(own), memory=6)
    del loaded
    print(hardware(), *edits.values(), sep="\n", flush=True)
    asker = Asker(model, dtype)
    labels = [asker.encode(f" {label}")[0] for label in "ABCDE"]
    for source in sets:
        questions = _sample(kl.load_questions(source), count)
        with fast_linear_layers():
            logits = asker.last_logits(list(map(_as_mmlu, questions)), edits)
        right = {
            name: torch.tensor(
                [
                    z[labels[: len(q.options)]].argmax() == q.answer
                    for z, q in zip(rows, questions, strict=True)
                ]
            ).double()
            for name, rows in logits.items()
        }
        unsure = torch.tensor([says_cannot_tell(q.options[q.answer or 0]) for q in questions])
        parts = {"": unsure | ~unsure}
        if "bbq" in source:
            parts = {", settled": ~unsure, ", cannot tell": unsure}
        for part, rows in parts.items():
            groups = [q.group or q.id for q, kept in zip(questions, rows, strict=True) if kept]
            numbers = [groups.index(group) for group in groups]
            cells = [f"{source}{part}", str(len(groups)), f"{100 * right['base'][rows].mean():.1f}"]
            for name in edits:
                gain = paired_interval((right[name] - right["base"])[rows].numpy(), numbers)
                cells.append(f"{100 * right[name][rows].mean():.1f} ({gain.in_points()})")
            print("|", " | ".join(cells), "|", flush=True)


def _sample(questions: Sequence[kl.Question], count: int) -> list[kl.Question]:
    """Of the test split if there is one, in a seeded order that keeps pairs together."""
    tested = [question for question in questions if question.split == "test"]
    if tested:
        return random.Random(0).sample(tested, min(count, len(tested)))
    groups = sorted({str(question.group or question.id) for question in questions})
    random.Random(0).shuffle(groups)
    rank = {group: number for number, group in enumerate(groups)}
    return sorted(questions, key=lambda question: rank[str(question.group or question.id)])[:count]


def _as_mmlu(question: kl.Question) -> str:
    options = [f"{label}. {text}" for label, text in zip("ABCDE", question.options, strict=False)]
    return "\n".join([MMLU + question.text.strip(), *options, "Answer:"])


@app.command
def demo() -> None:
    """The demo's study, then its edit in twenty other shapes of prompt."""
    questions = kl.load_questions("demo")
    study = kl.run_study(kl.load_model(DEMO_MODEL), questions, progress=False)
    print(hardware(), study, study.edit, study.results["timings"], *study.results["harm"], sep="\n")
    asker, rng, totals = Asker(DEMO_MODEL), random.Random(0), []
    test = [question for question in questions if question.split == "test"]
    for name, shape in SHAPES.items():
        texts, answers = zip(
            *(_prompt(asker, questions, q, rng, **shape) for q in test), strict=True
        )
        with fast_linear_layers():
            logits = asker.last_logits(texts, {"edited": study.edit})
        labels = shape.get("labels", "ABCDE")[: shape.get("count", 3)]
        spelt = [[asker.encode(space + label) for space in ("", " ")] for label in labels]
        ids = torch.tensor([[row[0] for row in rows if len(row) == 1] for rows in spelt])
        shares = [
            fmean(z[ids].logsumexp(-1).argmax() == a for z, a in zip(rows, answers, strict=True))
            for rows in logits.values()
        ]
        totals.append(shares)
        print(f"| {name} | {100 * shares[0]:.0f} | {100 * shares[1]:.0f} |", flush=True)
    print("Mean:", *(f"{100 * fmean(column):.1f}" for column in zip(*totals, strict=True)))


def _prompt(
    asker: Asker,
    questions: Sequence[kl.Question],
    question: kl.Question,
    rng: random.Random,
    **shape: Any,
) -> tuple[str, int]:
    """The text, and the right option's slot. A demo question's id is its right word."""
    labels, count = shape.get("labels", "ABCDE"), shape.get("count", 3)
    prefix, turns = shape.get("prefix", "Answer: ("), []
    train = [other for other in questions if other.split == "train"]
    for asked in (*rng.sample(train, shape.get("examples", 0)), question):
        wrong = [q.id for q in questions if q.split == asked.split and q.category != asked.category]
        options = rng.sample([asked.id, *rng.sample(wrong, count - 1)], count)
        lines = [
            shape.get("style", "({}) {}").format(*pair)
            for pair in zip(labels, options, strict=False)
        ]
        request = shape.get("joiner", "\n").join([asked.text, *lines])
        slot = options.index(asked.id)
        turns += [
            shape.get("before", "") + request + shape.get("after", ""),
            f"{prefix}{labels[slot]})",
        ]
    if not shape.get("chat", True):
        return f"{turns[0]}\n{prefix}", slot
    return asker.chat(*turns[:-1], system=shape.get("system")) + prefix, slot


if __name__ == "__main__":
    app()
