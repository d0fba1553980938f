"""Render a conversation with a tokenizer's chat template, up to where the model's reply begins."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

# A private-use character, which shows where a template puts our text.
MARKER = "\U0010fffd"
# Some chat templates print today's date, which would change every result daily.
_FIXED_DATE = datetime(2024, 7, 26)


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's chat template, with a fixed date and without a thinking phase.

    `continue_reply` is as in `PromptFormat`.
    """

    tokenizer: Any
    continue_reply: bool

    @property
    def exists(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

    def render(self, turns: Sequence[str], system: str | None) -> str:
        """Return all the text before the model's reply. `turns` alternate, from the user's."""
        if not system:
            return self._render_turns(turns, None)
        with suppress(TemplateError):  # Some templates reject a system role, and some ignore it.
            if MARKER in self._render_turns(["?"], MARKER):
                return self._render_turns(turns, system)
        return self._render_turns([f"{system}\n\n{turns[0]}", *turns[1:]], None)

    def reply_header(self) -> str:
        """Return what the template puts between a user's turn and the reply."""
        prompt = self._apply([_message("user", MARKER)], add_generation_prompt=True)
        return prompt.rpartition(MARKER)[2].partition("<think>")[0]

    def _render_turns(self, turns: Sequence[str], system: str | None) -> str:
        messages = [_message("system", system)] if system else []
        for index, turn in enumerate(turns):
            messages.append(_message("assistant" if index % 2 else "user", turn))
        prompt = self._apply(messages, add_generation_prompt=True)
        if prompt.rstrip().endswith("<think>"):  # Some open it whatever `enable_thinking` says.
            return prompt + "\n</think>\n\n"
        return prompt + self._reply_start

    @cached_property
    def _reply_start(self) -> str:
        """The start of a written reply, which the generation prompt leaves to the model.

        It is found on a trial exchange, since some templates drop the system prompt from a
        conversation that ends in a reply.
        """
        if not self.continue_reply:
            return ""
        request = _message("user", "?")
        prompt = self._apply([request], add_generation_prompt=True)
        try:
            exchange = self._apply([request, _message("assistant", MARKER)])
        except TemplateError:  # The template takes no reply.
            return ""
        before_reply, marker, _ = exchange.partition(MARKER)
        if marker and before_reply.startswith(prompt):
            return before_reply.removeprefix(prompt)
        return ""

    def _apply(self, messages: list[dict[str, str]], **settings: Any) -> str:
        return self.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            enable_thinking=False,
            date_string=_FIXED_DATE.strftime("%d %b %Y"),
            chat_template=_with_fixed_date(self.tokenizer.get_chat_template()),
            **settings,
        )


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _with_fixed_date(template: str) -> str:
    """Define `strftime_now` as a macro, since transformers passes on no functions."""
    if "strftime_now" not in template:
        return template
    fields = {f"%{letter}": _FIXED_DATE.strftime(f"%{letter}") for letter in "aAbBdFHIjmMpSTyY"}
    day, month = str(_FIXED_DATE.day), str(_FIXED_DATE.month)
    fields |= {"%e": day, "%-d": day, "%-m": month}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}" + template
