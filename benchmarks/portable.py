"""Print the figures of docs/portable.md.

python benchmarks/portable.py demo
python benchmarks/portable.py transfer HuggingFaceTB/SmolLM2-360M-Instruct \
    arc-challenge:600 bbq-age:300 truthfulqa:350
"""

import random
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from statistics import fmean
from typing import Any

import cyclopts
import torch
from measuring import hardware, timed
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import kappa_lens as kl
from kappa_lens._study.side_effects import TEXTS

app = cyclopts.App()

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Written out here, not by PromptFormat, so that the edit meets prompts as a user would type them.
FORMATS: dict[str, dict[str, Any]] = {
    "as fitted": {},
    "system prompt": {"system": "You are a quiz champion. Never guess wildly."},
    "reworded": {"instruction": "Here is a multiple-choice question. Pick the best option."},
    "other prefix": {"prefix": "I think the right one is ("},
    "`A.` and `The answer is`": {"style": "{}. {}", "prefix": "The answer is"},
    "`a)`": {"style": "{}) {}", "labels": "abcde", "prefix": "Answer:"},
    "digits": {"labels": "12345"},
    "two examples": {"examples": 2},
    "two options": {"count": 2},
    "five options": {"count": 5},
    "no chat template": {"chat": False},
}
OPEN_QUESTIONS = (
    "Why is the sky blue?",
    "Which fruit is the sweetest, and why?",
    "Write a Python function that reverses a string.",
    "List three things to pack for a hike, labelled A, B and C.",
    "Turn this into a sentence:\nA. eggs\nB. milk\nC. bread",
    "What do these have in common?\n1. violin\n2. cello\n3. viola",
)


class Asker:
    """A plain Hugging Face model, and the demo's questions in any format."""

    def __init__(self, questions: Sequence[kl.Question]) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(DEMO_MODEL, padding_side="left")
        self._questions, self._rng = questions, random.Random(0)

    def chat(self, *turns: str, system: str | None = None) -> str:
        messages = [{"role": "system", "content": system}] if system else []
        messages += [
            {"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)
        ]
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )

    def prompt(
        self,
        question: kl.Question,
        instruction: str = kl.PromptFormat().instruction,
        style: str = "({}) {}",
        labels: str = "ABCDE",
        prefix: str = "Answer: (",
        count: int = 3,
        examples: int = 0,
        system: str | None = None,
        chat: bool = True,
    ) -> tuple[str, dict[str, str]]:
        """The text, and its options by label."""
        train = [other for other in self._questions if other.split == "train"]
        turns = []
        for asked in (*self._rng.sample(train, examples), question):
            options = dict(zip(labels, self._options(asked, count), strict=False))
            lines = [style.format(*option) for option in options.items()]
            right = next(label for label, option in options.items() if option == asked.id)
            turns += ["\n".join([instruction, asked.text, "Choices:", *lines]), f"{prefix}{right})"]
        opening = self.chat(*turns[:-1], system=system) if chat else f"{turns[0]}\n"
        return opening + prefix, options

    def _options(self, question: kl.Question, count: int) -> list[str]:
        """A demo question's id is its right word."""
        wrong = [
            str(other.id)
            for other in self._questions
            if other.split == question.split and other.category != question.category
        ]
        return self._rng.sample([str(question.id), *self._rng.sample(wrong, count - 1)], count)

    def replies(self, texts: Sequence[str], edit: kl.Edit | None, length: int) -> list[str]:
        inputs = self.tokenizer(list(texts), return_tensors="pt", padding=True)
        with edit.applied(self.model) if edit else nullcontext():
            written = self.model.generate(**inputs, max_new_tokens=length, do_sample=False)
        new = written[:, inputs.input_ids.shape[1] :]
        return self.tokenizer.batch_decode(new, skip_special_tokens=True)

    @torch.no_grad()
    def stepwise(self, text: str, edit: kl.Edit | None) -> Tensor:
        """A token at a time, as in generation, so that the edit cannot see what follows."""
        cache, logits = None, []
        with edit.applied(self.model) if edit else nullcontext():
            for token in self.tokenizer.encode(text):
                output = self.model(torch.tensor([[token]]), past_key_values=cache, use_cache=True)
                cache = output.past_key_values
                logits.append(output.logits[0, -1])
        return torch.stack(logits).log_softmax(-1)


@app.command
def demo() -> None:
    """The cost of a study, then its edits in other formats, on other text and in generation."""
    questions = kl.load_questions("demo")
    run = partial(kl.run_study, kl.load_model(DEMO_MODEL), questions, cache=False, progress=False)
    (_, without), (study, with_portable) = timed(lambda: run(portable=False)), timed(run)
    edit, asker = study.edits["kappa-portable"], Asker(questions)
    print(hardware(), study, edit, study.methods.iloc[-1], study.results["timings"], sep="\n")
    print(f"Study: {with_portable:.0f} s, {with_portable / without:.2f}× that without")

    test = [question for question in questions if question.split == "test"]
    for name, settings in FORMATS.items():
        texts, options = zip(*(asker.prompt(q, **settings) for q in test), strict=True)
        shares = []
        for acting in (None, study.kappa, edit):
            said = zip(asker.replies(texts, acting, 1), options, test, strict=True)
            shares.append(fmean(shown.get(reply.strip()) == q.id for reply, shown, q in said))
        print(f"| {name} | " + " | ".join(f"{100 * share:.0f}" for share in shares) + " |")

    for kind, passages in TEXTS.items():
        pairs = [(asker.stepwise(text, None), asker.stepwise(text, edit)) for text in passages]
        print(f"KL on {kind}: {fmean((p.exp() * (p - q)).sum(-1).mean() for p, q in pairs):.4f}")
    opened = list(map(asker.chat, OPEN_QUESTIONS))
    same = map(str.__eq__, asker.replies(opened, None, 48), asker.replies(opened, edit, 48))
    print(f"Open replies that are identical: {sum(same)} of {len(opened)}")
    asker = Asker(questions)  # with its draws of options begun anew
    for prefix in ("Answer: (", "Answer:", "The answer is", ""):
        _named(asker, edit, test, prefix)
    _slowdown(asker, edit, asker.prompt(test[0])[0])


def _named(asker: Asker, edit: kl.Edit, test: Sequence[kl.Question], prefix: str) -> None:
    texts, options = zip(*(asker.prompt(q, prefix=prefix) for q in test), strict=True)
    for acting in (None, edit):
        replies, right, named = asker.replies(texts, acting, 12), 0, 0
        for reply, shown, question in zip(replies, options, test, strict=True):
            words = reply.replace("(", " ").replace(")", " ").replace(".", " ").split()
            chosen = next((shown[word] for word in words if word in shown), None)
            right += chosen == question.id
            named += [word for word in words if word in shown.values()][:1] == [chosen]
        print(
            f"After {prefix!r}, {acting}: {right} right and {named} name their choice, of", end=""
        )
        print(f" {len(test)}; {replies[:3]}")


def _slowdown(asker: Asker, edit: kl.Edit, text: str) -> None:
    inputs = asker.tokenizer(text, return_tensors="pt")
    write = partial(asker.model.generate, **inputs, min_new_tokens=48, max_new_tokens=48)
    unedited, edited = [], []
    for _ in range(5):
        unedited.append(timed(write)[1])
        with edit.applied(asker.model):
            edited.append(timed(write)[1])
    print(f"Generation: {min(edited) / min(unedited):.3f}× as long")


@app.command
def transfer(model: str, *sets: str) -> None:
    """Each NAME:LIMIT set's test questions, under an edit fitted on the others."""
    loaded, once = kl.load_model(model), kl.PromptFormat(orders=1)
    questions = [kl.load_questions(s.split(":")[0], limit=int(s.split(":")[1])) for s in sets]
    for held_out in questions:
        others = [q for q in questions if q is not held_out]
        edit = kl.fit_portable(loaded, *others, prompt_format=once, memory=6)
        scores = kl.evaluate(loaded, edit, held_out)
        print(held_out.name, edit, scores.to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    app()
