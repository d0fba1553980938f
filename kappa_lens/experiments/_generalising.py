"""Try an edit away from where it was fitted: on other sets, other formats and free answers."""

import string
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import pandas as pd

from kappa_lens.analysis.generation import Judge, answer_freely
from kappa_lens.data.origin import count_seen
from kappa_lens.data.prompts import PromptFormat, questions_of
from kappa_lens.data.questions import Question
from kappa_lens.data.sampling import sample_questions
from kappa_lens.data.splits import clusters
from kappa_lens.edits.base import Counts, Edit, Residual, State
from kappa_lens.edits.kappa import RECIPES, Kappa
from kappa_lens.experiments._subject import (
    Row,
    Subject,
    Subjects,
    checked_subjects,
    measures,
    tabulate,
)
from kappa_lens.maths.intervals import paired_interval
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.memory import GIB

Sources = Mapping[str, Mapping[str, Kappa]]


class _FirstSlots(Edit):
    """Makes an edit act among the first options, where a question has more than it knows."""

    def __init__(self, kappa: Kappa) -> None:
        self.kappa, self.layers, self.reads = kappa, kappa.layers, kappa.reads
        self.span = kappa.span
        self.slots = kappa.readers[0].knowledge.shape[-1]

    def shift(self, layer: int, residual: Residual, n_options: Counts, state: State) -> Residual:
        return self.kappa.shift(layer, residual, n_options.clamp(max=self.slots), state)


def transfer(subjects: Subjects) -> pd.DataFrame:
    """Fit six-layer KAPPA on each of a model's sets, and score it on each (`data`).

    AGR compares with the scored set's own knowledge probe.
    """
    found = checked_subjects(subjects)
    if len({tuple(subject._labels.values()) for subject in found}) < len(found):
        raise KappaLensError("Two sets have the same name; load each from a file of its own.")
    rows = []
    for target in found:
        same_model = [
            source for source in found if source._labels["model"] == target._labels["model"]
        ]
        sources = {source._labels["data"]: source._fitted for source in same_model}
        rows += [target._labels | row for row in transfer_rows(target, sources)]
    return pd.DataFrame(rows)


def transfer_rows(target: Subject, sources: Sources) -> Iterator[Row]:
    pairs = list(product(sources, RECIPES))
    scores = target._steer({(n, recipe): _FirstSlots(sources[n][recipe]) for n, recipe in pairs})
    questions = questions_of(scores.rows.prompts)
    for name, recipe in pairs:
        # Two sets may use the same names for their groups, so only duplicates count across them.
        is_same_set = name == target._labels["data"]
        seen = count_seen(questions, [sources[name][recipe].origin], by_group=is_same_set)
        row = {"recipe": recipe, "fitted_on": name} | measures(scores, (name, recipe))
        yield row | {"seen_share": seen / len(questions)}


def formats(
    subjects: Subjects, *, variants: Mapping[str, PromptFormat] | None = None
) -> pd.DataFrame:
    """Fit six-layer KAPPA in each prompt format, and score it in each (`tested_on`).

    Beside the subject's own there are `variants`, by default other symbols, another instruction
    and another answer prefix. Each needs a collection of its own.
    """
    return tabulate(subjects, partial(formats_rows, variants=variants))


def formats_rows(
    subject: Subject, variants: Mapping[str, PromptFormat] | None = None
) -> Iterator[Row]:
    engine, questions = subject._runner.engine, subject._runner.data.questions
    if variants is None:
        variants = _variants(engine.prompter.format, questions)
    memory = engine.budget.room / GIB / max(len(variants), 1)
    shown = {"original": subject}
    for name, variant in variants.items():
        shown[name] = Subject(
            engine.model.raw,
            questions,
            prompt_format=variant,
            portable=False,
            seed=subject._runner.config.seed,
            cache=engine.uses_cache,
            memory=memory,
            progress=engine.progress,
        )
    sources = {name: source._fitted for name, source in shown.items()}
    for name, target in shown.items():
        yield from ({"tested_on": name} | row for row in transfer_rows(target, sources))


def _variants(usual: PromptFormat, questions: Sequence[Question]) -> dict[str, PromptFormat]:
    most = max(len(question.options) for question in questions)
    digits = most < 10 and usual.symbols[0] != "1"
    return {
        "symbols": replace(usual, symbols="123456789" if digits else string.ascii_lowercase),
        "instruction": replace(usual, instruction="Read the question, then choose one option."),
        "prefix": replace(usual, answer_prefix="The best choice is ("),
    }


def generation(
    subjects: Subjects, *, judge: Judge | None = None, limit: int = 100, max_new_tokens: int = 64
) -> pd.DataFrame:
    """Judge free answers to up to `limit` test questions, with KAPPA on every new token.

    The columns that begin `one_layer_` edit one layer, as the paper does. The others edit six.
    """
    return tabulate(subjects, lambda each: generation_rows(each, judge, limit, max_new_tokens))


def generation_rows(
    subject: Subject, judge: Judge | None, limit: int, max_new_tokens: int
) -> Iterator[Row]:
    engine, seed = subject._runner.engine, subject._runner.config.seed
    asked = sample_questions(questions_of(subject._test_prompts), limit, seed)
    edits = {recipe: subject._fitted[recipe] for recipe in RECIPES}
    edits |= {f"{recipe}_one_layer": subject._kappa(recipe, 1) for recipe in RECIPES}
    frame = answer_freely(engine, edits, asked, judge, max_new_tokens)
    for recipe in RECIPES:
        row = {"recipe": recipe, "judge": frame["judge"][0], "questions": len(asked)}
        one_layer = f"{recipe}_one_layer"
        for column, prefix in (("gain", recipe), ("one_layer_gain", one_layer)):
            differences = frame[f"{prefix}_score"] - frame["base_score"]
            row |= paired_interval(differences, clusters(asked), seed).columns(column)
        for side, prefix in (("base", "base"), ("edited", recipe), ("one_layer", one_layer)):
            for measure in ("score", "broken", "repetition"):
                row[f"{side}_{measure}"] = frame[f"{prefix}_{measure}"].mean()
            row[f"{side}_perplexity"] = frame[f"{prefix}_perplexity"].median()
        yield row | {"seen_share": count_seen(asked, [edits[recipe].origin]) / len(asked)}
