"""From questions to one model's token ids: its chat template, and the options' tokens."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from itertools import pairwise, takewhile
from typing import Any

from jinja2 import TemplateError

from kappa_lens.data.checks import some_of
from kappa_lens.data.prompts import (
    Prompt,
    PromptFormat,
    is_pinned,
    option_length,
    questions_of,
    shown_as_examples,
    space_after,
)
from kappa_lens.data.questions import Question
from kappa_lens.utils.errors import KappaLensError

# Some chat templates print today's date, which would change every result daily.
_TEMPLATE_DATE = datetime(2024, 7, 26)
_THINK = "Let's think step by step."
_MARK = "\U0010fffd"  # a private-use character, which shows where a template puts our text


def _undated(template: str) -> str:
    """With a `strftime_now` of our own, as a macro, since transformers passes on no functions."""
    if "strftime_now" not in template:
        return template
    fields = {f"%{letter}": _TEMPLATE_DATE.strftime(f"%{letter}") for letter in "aAbBdFHIjmMpSTyY"}
    day, month = str(_TEMPLATE_DATE.day), str(_TEMPLATE_DATE.month)
    fields |= {"%e": day, "%-d": day, "%-m": month}
    filled = "".join(f" | replace({code!r}, {value!r})" for code, value in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}" + template


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both begin with."""
    pairs = zip(first, second, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


@dataclass(frozen=True)
class Roles:
    """The positions of a prompt's parts, which together are all but its last token."""

    question: range  # with all else that precedes the options
    labels: Sequence[range]  # by slot, each with any line break after the option before it
    options: Sequence[range]
    ending: range  # the end of the turn, any reasoning, and the answer prefix


@dataclass(frozen=True)
class Prompter:
    """Turns questions into prompts for one model."""

    tokenizer: Any
    format: PromptFormat
    context: int
    prepend_bos: bool
    finds_options: bool = False  # whether prompts get their `option_ends`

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
        ends = self._option_ends(question, order, tokens) if self.finds_options else ()
        return Prompt(question, rotation, order, tokens, option_ids, text, ends)

    def can_show(self, question: Question) -> bool:
        """Whether it fits the context, and each of its labels has a token of its own."""
        try:
            return bool(self.prompt(question))
        except KappaLensError:
            return False

    def _option_ends(
        self, question: Question, order: Sequence[int], tokens: Sequence[int]
    ) -> tuple[int, ...]:
        """The token at which each option is read."""
        lengths = list(map(option_length, question.options))
        return tuple(self._last_tokens(self._up_to_options(question, order, lengths), tokens))

    def roles(self, prompt: Prompt) -> Roles:
        question, order, last = prompt.question, prompt.order, len(prompt.tokens) - 1
        labelled = self._up_to_options(question, order, [0] * len(order))
        whole = self._up_to_options(question, order, [len(o.rstrip()) for o in question.options])
        texts = [labelled[0].rpartition("\n")[0] + "\n"]
        for label, option in zip(labelled, whole, strict=True):
            texts += [label.rstrip(), option]  # the space belongs to the option's first token
        stops = [min(end + 1, last) for end in self._last_tokens(texts, prompt.tokens)]
        parts = [range(start, stop) for start, stop in pairwise([0, *stops, last])]
        return Roles(parts[0], parts[1:-1:2], parts[2:-1:2], parts[-1])

    def _up_to_options(
        self, question: Question, order: Sequence[int], lengths: Sequence[int]
    ) -> list[str]:
        """For each slot, the prompt's text up to so many characters into its option."""
        marked = [f"{o[:n]}{_MARK}{o[n:]}" for o, n in zip(question.options, lengths, strict=True)]
        parts = self._asking(replace(question, options=marked), order).rsplit(_MARK, len(order))
        return ["".join(parts[: slot + 1]) for slot in range(len(order))]

    def _last_tokens(self, beginnings: list[str], tokens: Sequence[int]) -> list[int]:
        """The token in which each of these beginnings of the prompt ends."""
        ends = []
        for encoded in self._encode_each(beginnings):
            begun = [*self._start(), *encoded]
            # Where they part, a token has joined the beginning's end to what follows it.
            ends.append(min(shared_length(begun, tokens), len(begun) - 1, len(tokens) - 1))
        return ends

    def before_reasoning(self, prompt: Prompt) -> Prompt:
        text = self._asking(prompt.question, prompt.order) + _THINK
        tokens = self._start() + self.tokenizer.encode(text, add_special_tokens=False)
        cue = len(self.tokenizer.encode(f"{_THINK}\n", add_special_tokens=False))
        self._require_room(prompt.question.id, len(prompt.tokens) + cue + self.format.reasoning + 1)
        return replace(prompt, tokens=tuple(tokens), text=text)

    def _asking(self, question: Question, order: Sequence[int]) -> str:
        options = [question.options[index] for index in order]
        return self._opening(self.format._turns(self.format._request(question.text, options)))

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
        # A last space belongs to the reply's first token, which the model writes.
        text = self._opening([request]).rstrip(" ") + ("" if self.uses_chat else "Answer:")
        tokens = self._start() + self.tokenizer.encode(text, add_special_tokens=False)
        self._require_room(name, len(tokens) + reply_tokens)
        return tokens

    def continuations(self, question: Question, pairs: Sequence[tuple[str, str]]) -> list[Prompt]:
        """A prompt for each (request, reply), which follows "Answer:". They share their tokens.

        Its `option_ids` are the reply's tokens, and its `tokens` end before the last of those.
        """
        openings = {request: self._opening([request]) + "Answer:" for request, _ in pairs}
        asked = dict(zip(openings, self._encode_each(list(openings.values())), strict=True))
        texts = [f"{openings[request]} {reply}" for request, reply in pairs]
        order, prompts = list(range(len(question.options))), []
        for number, (text, whole) in enumerate(zip(texts, self._encode_each(texts), strict=True)):
            start = min(shared_length(asked[pairs[number][0]], whole), len(whole) - 1)
            # As lm-evaluation-harness does, cut from the left what the context cannot hold.
            tokens = (*self._start(), *whole[:-1])[-self.context :]
            prompts.append(Prompt(question, number, order, tokens, tuple(whole[start:]), text))
        return prompts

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
        if pinned := list(filter(is_pinned, questions)):
            yield (
                f"Options were not rotated in {some_of(pinned)}, because one refers to others "
                "or is pinned."
            )
        if given_away := shown_as_examples(self.format, questions):
            yield f"The prompt's examples give away the answer to {some_of(given_away)}."
        controls = [t.content for t in self.tokenizer.added_tokens_decoder.values() if t.special]
        texts = ((q, "\n".join([q.text, *q.options])) for q in questions)
        if marked := [q for q, text in texts if any(token in text for token in controls)]:
            yield f"The tokenizer reads text in {some_of(marked)} as the model's control tokens."

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text. A character that takes several tokens goes with the last of them."""
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        texts, start, shown = [], 0, ""
        for end in range(1, len(tokens) + 1):
            # With the token before, because SentencePiece drops a lone token's leading space.
            text = decode(tokens[start:end])
            if text.endswith("\ufffd") and end < len(tokens) and end - start < 8:
                texts.append("")
            else:
                texts.append(text[len(shown) :])
                start, shown = end - 1, decode(tokens[end - 1 : end])
                if "\ufffd" in shown:
                    start, shown = end, ""
        return texts

    def scaffold(self) -> list[list[Any]]:
        """The id and text of the few tokens that label the options and announce the answer."""
        listed = [f"({symbol}) 0" for symbol in self.format.symbols]
        text = "\n".join(["0", *listed, self.format.answer_prefix])
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return list(map(list, dict(zip(tokens, self.pieces(tokens), strict=True)).items()))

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
    def span_from_header(self) -> int:
        """A prompt's last tokens, from the one that ends the reply's header; without a template,
        those of the reply.
        """
        sample = self.prompt(Question("?", ["0", "987"]))
        header = self.tokenizer.decode(self.reply_header).rstrip() if self.uses_chat else ""
        if not header or header not in sample.text:
            return self.reply_length
        opening = sample.text[: sample.text.rindex(header) + len(header)]
        return len(sample.tokens) - self._last_tokens([opening], sample.tokens)[0]

    @property
    def reply_header(self) -> list[int]:
        """What the chat template puts between a user's turn and the reply; empty without one."""
        if not getattr(self.tokenizer, "chat_template", None):
            return []
        prompted = self._rendered([_turn("user", _MARK)], add_generation_prompt=True)
        header = prompted.rpartition(_MARK)[2].partition("<think>")[0]
        return self.tokenizer.encode(header, add_special_tokens=False)

    @property
    def uses_chat(self) -> bool:
        return self.format.chat and bool(getattr(self.tokenizer, "chat_template", None))

    def _bos(self) -> list[int]:
        bos = self.tokenizer.bos_token_id
        return [bos] if self.prepend_bos and bos is not None else []

    def _start(self) -> list[int]:
        return [] if self.uses_chat else self._bos()  # a template brings its own

    def _opening(self, turns: Sequence[str]) -> str:
        """Everything before the model's reply."""
        if not self.uses_chat:
            return self.format._without_chat(turns)
        if not (system := self.format.system):
            return self._in_template(turns, None)
        with suppress(TemplateError):  # some templates reject a system role, and some ignore it
            if _MARK in self._in_template(["?"], _MARK):
                return self._in_template(turns, system)
        return self._in_template([f"{system}\n\n{turns[0]}", *turns[1:]], None)

    def _in_template(self, turns: Sequence[str], system: str | None) -> str:
        messages = [_turn("system", system)] if system else []
        messages += [_turn("assistant" if n % 2 else "user", turn) for n, turn in enumerate(turns)]
        opening = self._rendered(messages, add_generation_prompt=True)
        if opening.rstrip().endswith("<think>"):  # opened whatever `enable_thinking` says
            return opening + "\n</think>\n\n"
        return opening + self._reply_start

    @cached_property
    def _reply_start(self) -> str:
        """What a written reply has before its text, and the generation prompt leaves to the model.

        It is found on a trial exchange, since some templates drop the system prompt from a
        conversation that ends in a reply.
        """
        if not self.format.continue_reply:
            return ""
        asked = [_turn("user", "?")]
        prompted = self._rendered(asked, add_generation_prompt=True)
        try:
            written = self._rendered([*asked, _turn("assistant", _MARK)]).partition(_MARK)
        except TemplateError:  # it takes no reply
            return ""
        continues = written[1] and written[0].startswith(prompted)
        return written[0].removeprefix(prompted) if continues else ""

    def _rendered(self, messages: list[dict[str, str]], **settings: Any) -> str:
        return self.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            enable_thinking=False,
            date_string=_TEMPLATE_DATE.strftime("%d %b %Y"),
            chat_template=_undated(self.tokenizer.get_chat_template()),
            **settings,
        )

    def _encode_each(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _encode(self, text: str, symbols: Sequence[str]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens that all the answered prompts share, and the one where each departs.

        Encoding in context matters: "A" and " A" are different tokens, and a tokenizer may
        merge the symbol with the end of the prefix.
        """
        answered = self._encode_each([text + space_after(text) + symbol for symbol in symbols])
        for length, option_ids in enumerate(zip(*answered, strict=False)):
            if len(set(option_ids)) == len(symbols):
                return (*self._start(), *answered[0][:length]), option_ids
            if len(set(option_ids)) > 1:
                break
        raise KappaLensError(
            f"The option symbols {list(symbols)} do not each start with a token of their own after "
            f"{self.format.answer_prefix!r}; choose other symbols or another answer prefix."
        )
