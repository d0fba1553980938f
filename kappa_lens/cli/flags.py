"""Flags that several commands share."""

import random
import runpy
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from typing import Annotated, Any

from cyclopts import Parameter

from kappa_lens.data.loaders.load import load_with_layout, warn_about
from kappa_lens.data.loaders.table import AnswersAre, Overrides
from kappa_lens.data.prompts import PromptFormat, with_answer_at
from kappa_lens.data.questions import Question, QuestionSet
from kappa_lens.data.splits import assign_splits
from kappa_lens.utils.errors import KappaLensError

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAVED_EDIT = "kappa-results/kappa.safetensors"  # text, since a Path would mangle "hf://"
CacheFlag = Annotated[
    bool, Parameter(show_default=False, help="Reuse and store activations, as is the default.")
]


@Parameter(name="*", group="The model", negative=())
@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    revision: str | None = None
    """A branch, tag or commit of a model on the hub, such as step1000."""
    dtype: str = "float32"
    """float32, bfloat16, float16, 8bit, 4bit, or auto for bfloat16 where it is much faster."""
    device: str | None = None
    """By default CUDA if there is one, and else the CPU. auto splits the model over all GPUs."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""

    def load(self, name: str) -> Any:
        from kappa_lens.engine import load_model

        return load_model(name, **vars(self))

    def following(self, origin: Mapping[str, Any], name: str) -> "ModelFlags":
        """Take the revision in a saved edit's origin, if `name` is its model and none was given."""
        from kappa_lens.engine import full_name

        if self.revision is None and full_name(name) == origin.get("model"):
            return replace(self, revision=origin.get("revision"))
        return self


@Parameter(name="*", group="The prompt", negative=())
@dataclass(frozen=True, kw_only=True)
class PromptFlags:
    symbols: str | None = None
    """The options' labels, as QKEU or as i,ii,iii. By default A, B, C, ..."""
    instruction: str | None = None
    """The line before the question."""
    answer_prefix: str | None = None
    """The start of the model's reply. By default "Answer: ("."""
    no_chat: bool = False
    """Do without the model's chat template."""
    reasoning: int = 0
    """Let the model reason for up to this many tokens before it answers."""

    system: str | None = None
    """A system prompt."""
    examples: str | None = None
    """Answered questions to show first: a file of them, or how many to take from training."""

    def format(self, questions: Sequence[Question] = (), seed: int = 0) -> PromptFormat:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if self.examples is not None:
            given["examples"] = _examples(self.examples, questions, seed)
        if self.symbols and "," in self.symbols:
            given["symbols"] = [symbol.strip() for symbol in self.symbols.split(",")]
        return PromptFormat(chat=not given.pop("no_chat"), **given)


def _examples(source: str, questions: Sequence[Question], seed: int) -> Sequence[Question]:
    if not source.isdecimal():
        return ReadingFlags().load(source)
    if not questions:
        raise KappaLensError("Here --examples serves every question set, so name a file of them.")
    train = [
        q for q in assign_splits(questions, seed) if q.split == "train" and q.answer is not None
    ]
    if int(source) >= len(train):
        raise KappaLensError(
            f"--examples is {source}, but only {len(train)} training questions have an answer; "
            "ask for fewer, or name a file of examples."
        )
    # The answers take turns among the slots, so that the examples teach no favourite label.
    chosen = random.Random(seed).sample(train, int(source))
    return [with_answer_at(question, slot) for slot, question in enumerate(chosen)]


@Parameter(name="*", group="Free answers", negative=())
@dataclass(frozen=True, kw_only=True)
class GenerationFlags:
    max_new_tokens: int = 64
    """The longest answer."""
    judge: str | None = None
    """FILE.py:FUNCTION or MODULE:FUNCTION, from a question and a text to a score in [0, 1]. By
    default, texts are compared with the reference answers."""

    def load_judge(self) -> Any:
        if self.max_new_tokens < 1:
            raise KappaLensError(f"--max-new-tokens is {self.max_new_tokens}; give 1 or more.")
        if self.judge is None:
            return None
        home, _, name = self.judge.rpartition(":")
        try:
            names = runpy.run_path(home) if home.endswith(".py") else vars(import_module(home))
            return names[name]
        except (ImportError, OSError, KeyError, ValueError) as error:
            raise KappaLensError(
                f"Cannot load the judge {self.judge!r} ({error!r}); give FILE.py:FUNCTION or "
                "MODULE:FUNCTION."
            ) from error


@Parameter(name="*", group="Reading questions", negative=())
@dataclass(frozen=True, kw_only=True)
class ReadingFlags:
    skip_invalid: bool = False
    """Leave out bad rows and report each, instead of stopping."""
    allow_unanswered: bool = False
    """Keep questions that have no answer. --label-free implies it."""
    column: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    """ROLE=NAME, once for each role to set: question, context, options, wrong, answer, id, group,
    split, category or references. Put commas between several names; no name turns a role off."""
    answers_are: AnswersAre | None = None
    """How the answer column names an option."""
    table: str | None = None
    """The one sheet, JSON key, file or split to read."""
    header_row: int | None = None
    """The header's row, counted from 1, or 0 where there is none."""
    delimiter: str | None = None
    """The character between the cells of a CSV file."""
    option_separator: str | None = None
    """The text between options that share a cell."""
    encoding: str | None = None
    """The encoding of a text file."""
    options: str | None = None
    """The options of every question, for a set that lists none, such as negative,positive."""
    pin: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()
    """An option's text, once for each. A question that has that option is never rotated."""

    def load(self, source: str, *, limit: int | None = None, seed: int = 0) -> QuestionSet:
        found, _ = load_with_layout(source, self.overrides(), limit, seed)
        warn_about(found)
        return found

    def overrides(self) -> Overrides:
        flags = asdict(self)
        columns: dict[str, str] = {}
        for entry in flags.pop("column"):
            role, equals, name = entry.partition("=")
            if not equals or role in columns:
                raise KappaLensError(f"Cannot use --column {entry}; give ROLE=NAME, once a role.")
            columns[role] = name
        for flag in ("delimiter", "option_separator"):  # Shells make these two hard to type.
            flags[flag] = {r"\t": "\t", r"\n": "\n"}.get(flags[flag], flags[flag])
        listed = flags.pop("options")
        separator = flags["option_separator"] or ","
        options = tuple(map(str.strip, listed.split(separator))) if listed else ()
        return Overrides(columns=columns, options=options, **flags)
