"""Remember what edits know about the tokens in a key-value cache or a recurrent state.

It is kept on the cache itself, so it follows a copy, and ends when the cache does.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from jaxtyping import Float
from torch import Tensor

from kappa_lens.edits.option_lists.transcript import UNSEEN, Transcript

CACHE_ARGUMENTS = ("past_key_values", "cache_params", "state")  # of transformers' models
_ATTRIBUTE = "_kappa_lens_memory"
_MARK_SIZE = 32


@dataclass
class TrackedSequence:
    """What one edit knows of one sequence.

    Attributes:
        scores: The option scorer's at each token, since any may turn out to end an option.
        prompt_end: The position that was last taken for the prompt's last token.
        is_guess: Whether nothing but the end of a call showed that.
        edited_from: The first position of its latest span, once that has been edited.
        n_options: The number of options in the prompt's question.
    """

    transcript: Transcript
    scores: list[list[float] | None] = field(default_factory=list)
    prompt_end: int | None = None
    is_guess: bool = False
    edited_from: int | None = None
    n_options: int | None = None

    def __len__(self) -> int:
        return len(self.transcript)

    def copy(self) -> "TrackedSequence":
        return replace(self, transcript=self.transcript.copy(), scores=self.scores[:])

    def resize(self, length: int) -> None:
        """Match a cache that was rolled back, or that grew while the edit was off."""
        self.transcript.cut(length)
        del self.scores[length:]
        self.scores += [None] * (length - len(self.scores))
        self.transcript.extend([UNSEEN] * (length - len(self)))
        if self.prompt_end is not None and self.prompt_end >= length:
            self.prompt_end, self.is_guess = None, False
        if self.edited_from is not None and self.edited_from >= length:
            self.edited_from = None


@dataclass
class CacheMemory:
    """The sequences that each edit follows in one cache.

    `marks` tell the cache's rows apart, as they were when it held `length` tokens.
    """

    sequences: dict[Hashable, list[TrackedSequence]] = field(default_factory=dict)
    marks: Float[Tensor, "row value"] | None = None
    length: int | None = None

    def __deepcopy__(self, _: Any) -> "CacheMemory":
        copies = {key: [row.copy() for row in rows] for key, rows in self.sequences.items()}
        return CacheMemory(copies, self.marks, self.length)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # so that a saved cache opens without kappa_lens

    @staticmethod
    def recall(cache: Any) -> tuple[int | None, "CacheMemory"]:
        """Return how many tokens the cache holds, if that is known, and its memory."""
        length = 0 if cache is None else length_of(cache)
        if length == 0:
            return 0, CacheMemory()
        memory = getattr(_carrier(cache), _ATTRIBUTE, None)
        if not isinstance(memory, CacheMemory):
            memory = CacheMemory()
        if memory.marks is not None and memory.length == length:
            memory._follow_rows(_marks(cache, length))
        if length is None:  # a recurrent state does not count, but we may have
            length = max((len(rows[0]) for rows in memory.sequences.values()), default=None)
        return length, memory

    def keep_with(self, cache: Any, length: int | None) -> None:
        """Store this memory on the cache."""
        has_rows = any(len(rows) > 1 for rows in self.sequences.values())
        self.marks = _marks(cache, length) if has_rows else None
        self.length = length
        setattr(_carrier(cache), _ATTRIBUTE, self)

    def _follow_rows(self, marks: Tensor | None) -> None:
        """Reorder the sequences like the cache's rows, which beam search repeats and drops."""
        assert self.marks is not None
        if marks is None or marks.equal(self.marks):
            return
        distances = (marks[:, None] - self.marks).abs().sum(-1)
        parents = distances.argmin(-1).tolist()
        self.marks = marks
        for key, rows in self.sequences.items():
            self.sequences[key] = [
                rows[parent].copy() if parent in parents[:place] else rows[parent]
                for place, parent in enumerate(parents)
            ]


def length_of(cache: Any) -> int | None:
    """Count the tokens in a cache. A recurrent state that is in use gives None."""
    if hasattr(cache, "past_keys"):  # one layer of a HookedTransformer's
        return cache.past_keys.shape[1]
    try:
        return int(cache.get_seq_length())
    except (AttributeError, ValueError):
        is_used = cache.has_previous_state() if hasattr(cache, "has_previous_state") else True
        return None if is_used else 0


def cache_among(output: Any) -> Any:
    """Find the cache in what a Hugging Face decoder returned, if there is one."""
    if isinstance(output, dict):
        return next((output[name] for name in CACHE_ARGUMENTS if name in output), None)
    parts = output if isinstance(output, tuple) else ()
    return next((p for p in parts if isinstance(p, list) or hasattr(p, "get_seq_length")), None)


def _carrier(cache: Any) -> Any:
    return cache[0] if isinstance(cache, list | tuple) else cache  # RWKV's is a list of tensors


def _marks(cache: Any, length: int | None) -> Float[Tensor, "row value"] | None:
    """Take a few of the deepest layer's latest values, which depend on all of a row's tokens."""
    for layer in reversed(getattr(cache, "layers", ())):
        keys, states = getattr(layer, "keys", None), getattr(layer, "recurrent_states", None)
        states = states.get(0) if isinstance(states, dict) else states
        if length and isinstance(keys, Tensor) and keys.ndim == 4:
            states = keys[:, :, min(length, keys.shape[2]) - 1]
        if isinstance(states, Tensor):
            return states.detach().flatten(1)[:, :_MARK_SIZE].float().clone()
    return None
