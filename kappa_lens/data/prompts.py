"""Define how a question is shown: the prompt's text, and the orders of its options."""

import random
import string
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from itertools import permutations
from typing import Any

from kappa_lens.data.checks import has_dependent_option
from kappa_lens.data.questions import Question, content_key
from kappa_lens.utils.errors import KappaLensError


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    """How a question is shown.

    Attributes:
        instruction: The line before the question.
        symbols: The options' labels: a string of single characters, or a list.
        answer_prefix: The start of the model's reply. The next token is its answer.
        chat: Use the model's chat template, if it has one.
        orders: Show this many permutations of the options, in place of every cyclic rotation.
            1 shows them as given.
        reasoning: Let the model first write a chain of thought of up to this many tokens.
        system: A system prompt. Where the template has no such role, it opens the first turn.
        examples: Questions that are asked and answered first, with their options as given.
        continue_reply: Begin the reply as the template begins a written one, which may add a
            space, a line break or a channel's header to its generation prompt.
    """

    instruction: str = "Answer with the label of the right choice."
    symbols: Sequence[str] = string.ascii_uppercase
    answer_prefix: str = "Answer: ("
    chat: bool = True
    orders: int | None = None
    reasoning: int = 0
    system: str | None = None
    examples: Sequence[Question] = ()
    continue_reply: bool = True

    def __post_init__(self) -> None:
        symbols = tuple(map(str, self.symbols))
        if len(symbols) < 2 or len(set(symbols)) < len(symbols) or not all(map(str.strip, symbols)):
            raise KappaLensError(
                f"The option symbols {list(symbols)} must be two or more, distinct and not blank, "
                "such as ABCD."
            )
        object.__setattr__(self, "symbols", symbols)
        if self.orders is not None and self.orders < 1:
            raise KappaLensError(f"orders is {self.orders}; give 1 or more, or None for rotations.")
        if type(self.reasoning) is not int or self.reasoning < 0:
            raise KappaLensError(
                f"reasoning is {self.reasoning!r}; give a number of tokens, such as 128, or 0."
            )
        if not isinstance(self.system, str | None):
            raise KappaLensError(f"system is {self.system!r}; give a text, or None.")
        object.__setattr__(self, "examples", _checked_examples(self.examples))
        self._turns("")  # fails if an example has more options than there are symbols

    def render(self, text: str, options: Sequence[str]) -> str:
        """Return the prompt as a model without a chat template sees it."""
        turns = self._turns(self._request(text, options))
        return self._without_chat(turns) + self.answer_prefix

    def _turns(self, request: str) -> list[str]:
        """List each example's request and reply, and then `request`."""
        turns = []
        for example in self.examples:
            assert example.answer is not None
            turns.append(self._request(example.text, example.options))
            turns.append(self._reply(self.symbols[example.answer]))
        return [*turns, request]

    def _reply(self, symbol: str) -> str:
        """Write the whole reply that chooses a symbol, such as "Answer: (B)"."""
        prefix = self.answer_prefix
        closing_bracket = {"(": ")", "[": "]"}.get(prefix[-1:], "")
        return prefix + space_after(prefix) + symbol + closing_bracket

    def _without_chat(self, turns: Sequence[str]) -> str:
        """Join the system prompt and the turns as plain text."""
        exchanges = ["\n".join(turns[start : start + 2]) for start in range(0, len(turns), 2)]
        return "\n\n".join(filter(None, [self.system, *exchanges])) + "\n"

    def _orders(self, question: Question) -> Sequence[tuple[int, ...]]:
        """List the orders in which a question's options are shown."""
        return _option_orders(len(question.options), 1 if is_pinned(question) else self.orders)

    def _request(self, text: str, options: Sequence[str]) -> str:
        """Write the user's turn: the instruction, the question and the labelled options."""
        if len(options) > len(self.symbols):
            raise KappaLensError(
                f"A question has {len(options)} options but there are {len(self.symbols)} option "
                "symbols; give more with --symbols or PromptFormat(symbols=)."
            )
        labelled = zip(self.symbols, options, strict=False)
        choices = [f"({symbol}) {option}" for symbol, option in labelled]
        return "\n".join(filter(None, [self.instruction, text, "Choices:", *choices]))


@dataclass(frozen=True, kw_only=True)
class QuizFormat(PromptFormat):
    """A bare quiz with no chat template, which is how most harnesses ask."""

    instruction: str = ""
    answer_prefix: str = "Answer:"
    chat: bool = False

    def _request(self, text: str, options: Sequence[str]) -> str:
        labelled = zip(self.symbols, options, strict=False)
        choices = [f"{symbol}. {option}" for symbol, option in labelled]
        return "\n".join([f"{self.instruction}{text}", *choices])


def _checked_examples(given: Any) -> tuple[Question, ...]:
    examples = []
    for item in given if isinstance(given, Iterable) else [given]:
        # `format_record` stores an example as a mapping.
        example = Question(**item) if isinstance(item, Mapping) else item
        if not isinstance(example, Question) or example.answer is None:
            raise KappaLensError("examples must be a list of kl.Question, each with its answer.")
        examples.append(example)
    return tuple(examples)


def space_after(text: str) -> str:
    """Return the space, if any, that goes between a text and the label after it."""
    return " " if text[-1:].isalnum() or text.endswith((":", ".", "?")) else ""


def format_record(prompt_format: PromptFormat) -> dict[str, Any]:
    """Convert a format to the plain data that an `origin` holds. `format_of` reverses it."""
    examples = [
        {"text": example.text, "options": example.options, "answer": example.answer}
        for example in prompt_format.examples
    ]
    return asdict(replace(prompt_format, examples=())) | {"examples": examples}


def shown_as_examples(prompt_format: PromptFormat, questions: Iterable[Question]) -> list[Question]:
    """List the questions that are also the format's examples, which give their answers away."""
    shown = set(map(content_key, prompt_format.examples))
    return [question for question in questions if shown and content_key(question) in shown]


def with_answer_at(question: Question, slot: int) -> Question:
    """Rotate a question's answer into a slot, modulo its option count, unless it is pinned."""
    if question.answer is None or is_pinned(question):
        return question
    count = len(question.options)
    first = (question.answer - slot) % count
    options = [*question.options[first:], *question.options[:first]]
    return replace(question, options=options, answer=slot % count)


def fitted_format(parts: Iterable[Any]) -> PromptFormat:
    """Return the format that probes or edits were fitted with, or else the default."""
    for part in parts:
        if "prompt_format" in part.origin:
            return format_of(part.origin)
    return PromptFormat()


def format_of(origin: Mapping[str, Any]) -> PromptFormat:
    """Return the format that an `origin` records, or else the default."""
    return PromptFormat(**origin.get("prompt_format", {}))


@dataclass(frozen=True)
class Prompt:
    """One showing of a question. Slot `j` shows `question.options[order[j]]`.

    `rotation` numbers a question's showings, from 0. `option_ends` has the position of each
    option's last token, where the options were read.
    """

    question: Question
    rotation: int
    order: list[int] = field(hash=False)  # a list, since a tuple would not index a tensor's rows
    tokens: tuple[int, ...] = field(repr=False)
    option_ids: tuple[int, ...] = field(repr=False)
    text: str = field(repr=False)
    option_ends: tuple[int, ...] = field(default=(), repr=False)

    @property
    def answer(self) -> int | None:
        """The slot that shows the right option."""
        return None if self.question.answer is None else self.order.index(self.question.answer)


def questions_of(prompts: Iterable[Prompt]) -> list[Question]:
    """List each question once, however often it is shown."""
    return [prompt.question for prompt in prompts if prompt.rotation == 0]


def is_pinned(question: Question) -> bool:
    """Return whether the options must keep their order, as with "all of the above"."""
    return question.pinned or has_dependent_option(question)


@cache
def _option_orders(n_options: int, count: int | None) -> list[tuple[int, ...]]:
    """List every cyclic rotation, or `count` permutations. A single one is the given order."""
    given = tuple(range(n_options))
    if count is None:
        return [given[shift:] + given[:shift] for shift in range(n_options)]
    if count == 1:
        return [given]
    rng = random.Random(42)  # with this seed and shuffle, the orders are the KAPPA paper's
    if n_options > 7:  # too many to list
        return [tuple(rng.sample(given, n_options)) for _ in range(count)]
    orders = list(permutations(given))
    rng.shuffle(orders)
    return orders[:count]


def option_length(option: str) -> int:
    """Count an option's characters before a last stop, which may share a token with a newline."""
    return len(option.rstrip(" \t\r\n.,;。")) or len(option.rstrip())
