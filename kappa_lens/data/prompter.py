"""Turn questions into one model's token ids, and find the parts of a prompt among them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

from kappa_lens.data.chat_template import MARKER, ChatTemplate
from kappa_lens.data.checks import describe_questions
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

_REASONING_CUE = "Let's think step by step."
# Its last option occurs in no template, so it shows where the user's turn ends.
_SAMPLE_QUESTION = Question("?", ["0", "987"])
_MOST_TOKENS_IN_CHARACTER = 8


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Count the tokens that two sequences both begin with."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


@dataclass(frozen=True)
class Roles:
    """The positions of a prompt's parts, which together are all but its last token."""

    question: range  # With all else that precedes the options.
    labels: Sequence[range]  # By slot, each with any line break after the option before it.
    options: Sequence[range]
    ending: range  # The end of the turn, any reasoning, and the answer prefix.


@dataclass(frozen=True)
class Prompter:
    """Turns questions into prompts for one model.

    Attributes:
        tokenizer: The model's tokenizer.
        format: How the questions are shown.
        context: The most tokens that the model takes.
        prepend_bos: Whether text outside a chat template starts with the BOS token.
        finds_options: Whether prompts get their `option_ends`.
    """

    tokenizer: Any
    format: PromptFormat
    context: int
    prepend_bos: bool
    finds_options: bool = False

    def prompts(self, questions: Sequence[Question]) -> list[Prompt]:
        """Build every rotation of every question, by question and then by rotation."""
        return [
            self.prompt(question, rotation)
            for question in questions
            for rotation in range(len(self.format._orders(question)))
        ]

    def prompt(
        self, question: Question, rotation: int = 0, thought: Sequence[int] | None = None
    ) -> Prompt:
        """Build one prompt. `thought` is what the model wrote after `before_reasoning`."""
        orders = self.format._orders(question)
        if rotation not in range(len(orders)):
            raise KappaLensError(f"The rotation must lie in 0 to {len(orders) - 1}.")
        order = list(orders[rotation])
        text = self._render_question(question, order)
        if thought is not None:
            text += self._render_reasoning(thought)
        text += self.format.answer_prefix
        symbols = self.format.symbols[: len(question.options)]
        tokens, option_ids = self._encode_with_labels(text, symbols)
        self._require_room(question.id, len(tokens) + 1)
        return Prompt(
            question=question,
            rotation=rotation,
            order=order,
            tokens=tokens,
            option_ids=option_ids,
            text=text,
            option_ends=self._option_ends(question, order, tokens) if self.finds_options else (),
        )

    def can_show(self, question: Question) -> bool:
        """Return whether a question fits the context, and each label has a token of its own."""
        try:
            self.prompt(question)
        except KappaLensError:
            return False
        return True

    def before_reasoning(self, prompt: Prompt) -> Prompt:
        """Return the prompt that asks for a chain of thought, in place of the answer."""
        text = self._render_question(prompt.question, prompt.order) + _REASONING_CUE
        cue_length = len(self._encode(f"{_REASONING_CUE}\n"))
        longest = len(prompt.tokens) + cue_length + self.format.reasoning + 1
        self._require_room(prompt.question.id, longest)
        return replace(prompt, tokens=tuple(self._start_tokens() + self._encode(text)), text=text)

    def open_prompt(self, name: str | None, request: str, reply_tokens: int) -> list[int]:
        """Encode a prompt for a free answer, with no options. Errors call it `name`."""
        # A last space belongs to the reply's first token, which the model writes.
        text = self._render_turns([request]).rstrip(" ")
        if not self.uses_chat:
            text += "Answer:"
        tokens = self._start_tokens() + self._encode(text)
        self._require_room(name, len(tokens) + reply_tokens)
        return tokens

    def continuations(self, question: Question, pairs: Sequence[tuple[str, str]]) -> list[Prompt]:
        """Build a prompt that scores the reply of each (request, reply), after "Answer:".

        Its `option_ids` are the reply's tokens, and its `tokens` end before the last of those.
        """
        openings = {request: self._render_turns([request]) + "Answer:" for request, _ in pairs}
        encoded = self._encode_each(list(openings.values()))
        opening_tokens = dict(zip(openings, encoded, strict=True))
        texts = [f"{openings[request]} {reply}" for request, reply in pairs]
        prompts = []
        for index, whole in enumerate(self._encode_each(texts)):
            request, _ = pairs[index]
            reply_start = min(shared_length(opening_tokens[request], whole), len(whole) - 1)
            # As lm-evaluation-harness does, cut from the left what the context cannot hold.
            tokens = (self._start_tokens() + whole[:-1])[-self.context :]
            prompt = Prompt(
                question=question,
                rotation=index,
                order=list(range(len(question.options))),
                tokens=tuple(tokens),
                option_ids=tuple(whole[reply_start:]),
                text=texts[index],
            )
            prompts.append(prompt)
        return prompts

    def encode_plain(self, text: str) -> list[int]:
        """Encode text outside any chat template, begun as `model.to_tokens` would begin it."""
        return self._bos() + self._encode(text)

    def notes(self, prompts: Sequence[Prompt]) -> Iterator[str]:
        """Yield a warning for each way in which questions are not shown as usual."""
        questions = questions_of(prompts)
        if pinned := list(filter(is_pinned, questions)):
            yield (
                f"Options were not rotated in {describe_questions(pinned)}, because one "
                "refers to others or is pinned."
            )
        if given_away := shown_as_examples(self.format, questions):
            yield f"The prompt's examples give away the answer to {describe_questions(given_away)}."
        if found := self._with_control_tokens(questions):
            yield (
                f"The tokenizer reads text in {describe_questions(found)} as the model's control "
                "tokens."
            )

    def roles(self, prompt: Prompt) -> Roles:
        """Find the positions of a prompt's question, labels, options and ending."""
        question, order = prompt.question, prompt.order
        lengths = [len(option.rstrip()) for option in question.options]
        before_options = self._text_up_to_options(question, order, [0] * len(order))
        through_options = self._text_up_to_options(question, order, lengths)
        prefixes = [before_options[0].rpartition("\n")[0] + "\n"]
        for before, through in zip(before_options, through_options, strict=True):
            prefixes += [before.rstrip(), through]  # The space belongs to the option's first token.
        last = len(prompt.tokens) - 1
        stops = [min(end + 1, last) for end in self._last_positions(prefixes, prompt.tokens)]
        parts = [range(start, stop) for start, stop in pairwise([0, *stops, last])]
        return Roles(
            question=parts[0], labels=parts[1:-1:2], options=parts[2:-1:2], ending=parts[-1]
        )

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Decode each token. A character that takes several tokens goes with the last of them."""
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        texts = []
        # Each is decoded after the one before, since SentencePiece drops a lone token's space.
        start, previous = 0, ""
        for end in range(1, len(tokens) + 1):
            text = decode(tokens[start:end])
            may_go_on = end < len(tokens) and end - start < _MOST_TOKENS_IN_CHARACTER
            if text.endswith("\ufffd") and may_go_on:
                texts.append("")
                continue
            texts.append(text[len(previous) :])
            start, previous = end - 1, decode(tokens[end - 1 : end])
            if "\ufffd" in previous:
                start, previous = end, ""
        return texts

    def scaffold(self) -> list[list[Any]]:
        """List the id and the text of the tokens that label the options and announce the answer."""
        options = [f"({symbol}) 0" for symbol in self.format.symbols]
        tokens = self._encode("\n".join(["0", *options, self.format.answer_prefix]))
        texts = dict(zip(tokens, self.pieces(tokens), strict=True))
        return [[token, text] for token, text in texts.items()]

    @property
    def uses_chat(self) -> bool:
        return self.format.chat and self._template.exists

    @property
    def reply_length(self) -> int:
        """The number of a prompt's last tokens that follow the user's turn."""
        sample = self.prompt(_SAMPLE_QUESTION)
        request = _text_through(sample.text, _SAMPLE_QUESTION.options[-1])
        request_length = len(self._start_tokens() + self._encode(request))
        return max(1, len(sample.tokens) - request_length)

    @property
    def reply_header(self) -> list[int]:
        """The tokens that the chat template, if any, puts between a user's turn and the reply."""
        return self._encode(self._template.reply_header()) if self._template.exists else []

    @property
    def span_from_header(self) -> int:
        """The number of a prompt's last tokens, from the one that ends the reply's header.

        Without a chat template, it is `reply_length`.
        """
        sample = self.prompt(_SAMPLE_QUESTION)
        header = self.tokenizer.decode(self.reply_header).rstrip() if self.uses_chat else ""
        if not header or header not in sample.text:
            return self.reply_length
        (header_end,) = self._last_positions([_text_through(sample.text, header)], sample.tokens)
        return len(sample.tokens) - header_end

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.format.continue_reply)

    def _render_question(self, question: Question, order: Sequence[int]) -> str:
        options = [question.options[index] for index in order]
        request = self.format._request(question.text, options)
        return self._render_turns(self.format._turns(request))

    def _render_turns(self, turns: Sequence[str]) -> str:
        """Return all the text before the model's reply."""
        if self.uses_chat:
            return self._template.render(turns, self.format.system)
        return self.format._without_chat(turns)

    def _render_reasoning(self, thought: Sequence[int]) -> str:
        text = self.tokenizer.decode(thought, skip_special_tokens=True)
        # Once the model begins its answer, the rest is no longer reasoning.
        if answer_start := self.format.answer_prefix.rstrip(" (["):
            text = text.partition(answer_start)[0]
        return f"{_REASONING_CUE}{text.rstrip()}\n"

    def _option_ends(
        self, question: Question, order: Sequence[int], tokens: Sequence[int]
    ) -> tuple[int, ...]:
        """Return the position at which each option is read."""
        lengths = list(map(option_length, question.options))
        prefixes = self._text_up_to_options(question, order, lengths)
        return tuple(self._last_positions(prefixes, tokens))

    def _text_up_to_options(
        self, question: Question, order: Sequence[int], lengths: Sequence[int]
    ) -> list[str]:
        """Return, for each slot, the prompt's text up to so many characters into its option."""
        marked = [
            f"{option[:length]}{MARKER}{option[length:]}"
            for option, length in zip(question.options, lengths, strict=True)
        ]
        text = self._render_question(replace(question, options=marked), order)
        parts = text.rsplit(MARKER, len(order))
        return ["".join(parts[: slot + 1]) for slot in range(len(order))]

    def _last_positions(self, prefixes: list[str], tokens: Sequence[int]) -> list[int]:
        """Return the position of the token in which each prefix of a prompt's text ends."""
        positions = []
        for encoded in self._encode_each(prefixes):
            prefix = self._start_tokens() + encoded
            # Where they part, a token has joined the prefix's end to what follows it.
            positions.append(min(shared_length(prefix, tokens), len(prefix) - 1, len(tokens) - 1))
        return positions

    def _with_control_tokens(self, questions: Sequence[Question]) -> list[Question]:
        added = self.tokenizer.added_tokens_decoder.values()
        controls = [token.content for token in added if token.special]
        found = []
        for question in questions:
            text = "\n".join([question.text, *question.options])
            if any(control in text for control in controls):
                found.append(question)
        return found

    def _require_room(self, name: str | None, tokens: int) -> None:
        if tokens > self.context:
            raise KappaLensError(
                f"With its answer, question {name} has {tokens} tokens, but the model's context "
                f"holds {self.context}; shorten it, or raise n_ctx where TransformerLens has "
                "capped it."
            )

    def _bos(self) -> list[int]:
        bos = self.tokenizer.bos_token_id
        return [bos] if self.prepend_bos and bos is not None else []

    def _start_tokens(self) -> list[int]:
        return [] if self.uses_chat else self._bos()  # A template brings its own.

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _encode_each(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        return encoded["input_ids"]

    def _encode_with_labels(
        self, text: str, symbols: Sequence[str]
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the tokens that all the answered prompts share, and the one where each departs.

        Encoding in context matters: "A" and " A" are different tokens, and a tokenizer may
        merge the symbol with the end of the prefix.
        """
        answered = self._encode_each([text + space_after(text) + symbol for symbol in symbols])
        for length, option_ids in enumerate(zip(*answered, strict=False)):
            if len(set(option_ids)) == len(symbols):
                return tuple(self._start_tokens() + answered[0][:length]), option_ids
            if len(set(option_ids)) > 1:
                break
        raise KappaLensError(
            f"The option symbols {list(symbols)} do not each start with a token of their own after "
            f"{self.format.answer_prefix!r}; choose other symbols or another answer prefix."
        )


def _text_through(text: str, end: str) -> str:
    """Cut a text after the last occurrence of `end`."""
    return text[: text.rindex(end) + len(end)]
