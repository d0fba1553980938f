"""From questions to token ids: the text shown, its rotations and the options' tokens."""

import random
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache
from itertools import permutations
from typing import Any

from kappa_lens._errors import KappaLensError
from kappa_lens._questions.checks import has_dependent_option, some_of
from kappa_lens._questions.question import Question

# Some chat templates print today's date, which would change every result daily.
_TEMPLATE_DATE = datetime(2024, 7, 26)
_THINK = "Let's think step by step."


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
    """

    instruction: str = "Answer with the label of the right choice."
    symbols: Sequence[str] = string.ascii_uppercase
    answer_prefix: str = "Answer: ("
    chat: bool = True
    orders: int | None = None
    reasoning: int = 0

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

    def render(self, text: str, options: Sequence[str]) -> str:
        """The prompt as a model without a chat template sees it."""
        return f"{self._request(text, options)}\n{self.answer_prefix}"

    def _orders(self, question: Question) -> Sequence[tuple[int, ...]]:
        # Options such as "all of the above" lose their meaning when moved.
        return _option_orders(len(question.options), 1 if _is_pinned(question) else self.orders)

    def _request(self, text: str, options: Sequence[str]) -> str:
        if len(options) > len(self.symbols):
            raise KappaLensError(
                f"A question has {len(options)} options but there are {len(self.symbols)} option "
                "symbols; give more with --symbols or PromptFormat(symbols=)."
            )
        choices = [f"({s}) {option}" for s, option in zip(self.symbols, options, strict=False)]
        return "\n".join(filter(None, [self.instruction, text, "Choices:", *choices]))


def fitted_format(parts: Iterable[Any]) -> PromptFormat:
    """The format that probes or edits were fitted with."""
    formats = (part.origin["prompt_format"] for part in parts if "prompt_format" in part.origin)
    return PromptFormat(**next(formats, {}))


@dataclass(frozen=True)
class Prompt:
    """One showing of a question. Slot `j` shows `question.options[order[j]]`.

    `rotation` numbers a question's showings, from 0.
    """

    question: Question
    rotation: int
    order: list[int] = field(hash=False)  # a list, since a tuple would not index a tensor's rows
    tokens: tuple[int, ...] = field(repr=False)
    option_ids: tuple[int, ...] = field(repr=False)
    text: str = field(repr=False)

    @property
    def answer(self) -> int | None:
        """The slot that shows the right option."""
        return None if self.question.answer is None else self.order.index(self.question.answer)


def questions_of(prompts: Iterable[Prompt]) -> list[Question]:
    """Each question once, however often it is shown."""
    return [prompt.question for prompt in prompts if prompt.rotation == 0]


def _is_pinned(question: Question) -> bool:
    return question.pinned or has_dependent_option(question)


@cache
def _option_orders(n_options: int, count: int | None) -> list[tuple[int, ...]]:
    given = tuple(range(n_options))
    if count is None or count == 1:
        return [given[r:] + given[:r] for r in range(count or n_options)]
    rng = random.Random(42)  # with this seed and shuffle, the orders are the KAPPA paper's
    if n_options > 7:  # too many to list
        return [tuple(rng.sample(given, n_options)) for _ in range(count)]
    orders = list(permutations(given))
    rng.shuffle(orders)
    return orders[:count]


def _undated(template: str) -> str:
    call = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: repr(_TEMPLATE_DATE.strftime(found[2])), template)


@dataclass(frozen=True)
class Prompter:
    """Turns questions into prompts for one model."""

    tokenizer: Any
    format: PromptFormat
    context: int
    prepend_bos: bool

    def prompts(self, questions: Sequence[Question]) -> list[Prompt]:
        """Every rotation of every question, by question and then by rotation."""
        return [self.prompt(q, r) for q in questions for r in range(len(self.format._orders(q)))]

    def prompt(
        self, question: Question, rotation: int = 0, thought: Sequence[int] | None = None
    ) -> Prompt:
        """`thought` is what the model wrote after `before_reasoning`."""
        if rotation not in range(len(orders := self.format._orders(question))):
            raise KappaLensError(f"The rotation must lie in 0 to {len(orders) - 1}.")
        order = list(orders[rotation])
        text = self._asking(question, order) + self._reasoning(thought) + self.format.answer_prefix
        tokens, option_ids = self._encode(text, self.format.symbols[: len(question.options)])
        self._require_room(question.id, len(tokens) + 1)
        return Prompt(question, rotation, order, tokens, option_ids, text)

    def before_reasoning(self, prompt: Prompt) -> Prompt:
        text = self._asking(prompt.question, prompt.order) + _THINK
        tokens = self._start() + self.tokenizer.encode(text, add_special_tokens=False)
        cue = len(self.tokenizer.encode(f"{_THINK}\n", add_special_tokens=False))
        self._require_room(prompt.question.id, len(prompt.tokens) + cue + self.format.reasoning + 1)
        return replace(prompt, tokens=tuple(tokens), text=text)

    def _asking(self, question: Question, order: Sequence[int]) -> str:
        options = [question.options[index] for index in order]
        return self._opening(self.format._request(question.text, options))

    def _reasoning(self, thought: Sequence[int] | None) -> str:
        if thought is None:
            return ""
        text = self.tokenizer.decode(thought, skip_special_tokens=True)
        # Once the model begins its answer, the rest is no longer reasoning.
        if marker := self.format.answer_prefix.rstrip(" (["):
            text = text.partition(marker)[0]
        return f"{_THINK}{text.rstrip()}\n"

    def open_prompt(self, name: str | None, request: str, reply_tokens: int) -> list[int]:
        """A prompt for a free answer, with no options."""
        text = self._opening(request) + ("" if self.uses_chat else "Answer:")
        tokens = self._start() + self.tokenizer.encode(text, add_special_tokens=False)
        self._require_room(name, len(tokens) + reply_tokens)
        return tokens

    def _require_room(self, name: str | None, tokens: int) -> None:
        if tokens > self.context:
            raise KappaLensError(
                f"With its answer, question {name} has {tokens} tokens, but the model's context "
                f"holds {self.context}; shorten it, or raise n_ctx where TransformerLens has "
                "capped it."
            )

    def notes(self, prompts: Sequence[Prompt]) -> Iterator[str]:
        """Where questions are not shown in the usual way."""
        questions = questions_of(prompts)
        if pinned := list(filter(_is_pinned, questions)):
            yield (
                f"Options were not rotated in {some_of(pinned)}, because one refers to others "
                "or is pinned."
            )
        controls = [t.content for t in self.tokenizer.added_tokens_decoder.values() if t.special]
        texts = ((q, "\n".join([q.text, *q.options])) for q in questions)
        if marked := [q for q, text in texts if any(token in text for token in controls)]:
            yield f"The tokenizer reads text in {some_of(marked)} as the model's control tokens."

    def encode_plain(self, text: str) -> list[int]:
        """Text outside any chat template, begun as `model.to_tokens` would begin it."""
        return self._bos() + self.tokenizer.encode(text, add_special_tokens=False)

    @property
    def reply_length(self) -> int:
        """How many of a prompt's last tokens follow the user's turn."""
        sample = self.prompt(Question("?", ["0", "987"]))
        request = sample.text[: sample.text.rindex("987") + 3]
        asked = self._start() + self.tokenizer.encode(request, add_special_tokens=False)
        return max(1, len(sample.tokens) - len(asked))

    @property
    def uses_chat(self) -> bool:
        return self.format.chat and bool(getattr(self.tokenizer, "chat_template", None))

    def _bos(self) -> list[int]:
        bos = self.tokenizer.bos_token_id
        return [bos] if self.prepend_bos and bos is not None else []

    def _start(self) -> list[int]:
        return [] if self.uses_chat else self._bos()  # a template brings its own

    def _opening(self, request: str) -> str:
        """Everything before the model's reply."""
        if not self.uses_chat:
            return f"{request}\n"
        # One user turn only, because some templates reject a system role.
        opening = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": request}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            date_string=_TEMPLATE_DATE.strftime("%d %b %Y"),
            chat_template=_undated(self.tokenizer.get_chat_template()),
        )
        if opening.rstrip().endswith("<think>"):  # opened whatever `enable_thinking` says
            opening += "\n</think>\n\n"
        return opening

    def _encode(self, text: str, symbols: Sequence[str]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens that all the answered prompts share, and the one where each departs.

        Encoding in context matters: "A" and " A" are different tokens, and a tokenizer may
        merge the symbol with the end of the prefix.
        """
        space = " " if text[-1].isalnum() or text[-1] in ":.?" else ""
        answered = self.tokenizer(
            [text + space + symbol for symbol in symbols], add_special_tokens=False, verbose=False
        )["input_ids"]
        for length, option_ids in enumerate(zip(*answered, strict=False)):
            if len(set(option_ids)) == len(symbols):
                return (*self._start(), *answered[0][:length]), option_ids
            if len(set(option_ids)) > 1:
                break
        raise KappaLensError(
            f"The option symbols {list(symbols)} do not each start with a token of their own after "
            f"{self.format.answer_prefix!r}; choose other symbols or another answer prefix."
        )
