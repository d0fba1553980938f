"""Lays prompts out for the fastest path that gives the plain path's results."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from torch import Tensor

from kappa_lens._activations import hook_name
from kappa_lens._engine.batch import Batch
from kappa_lens._engine.batching import is_out_of_memory
from kappa_lens._engine.model import Model
from kappa_lens._engine.packed import PackedBatch, Tree, Trunk
from kappa_lens._engine.steering import Counts, Place, Residual, State
from kappa_lens._engine.unpacked import CachedBatch, PlainBatch, ResumedBatch
from kappa_lens._errors import KappaLensError
from kappa_lens._prompts import Prompt

Sample = tuple[list[Tensor], list[Tensor]]  # what a pass gives, and what nudges then change


@dataclass
class Proven:
    """Packed replays have matched plain ones on a prompt of this `length`, with that `reach`."""

    length: int = 0
    reach: int = 0
    fused: bool = False


class Routes:
    """A fast path is used once its `try_` method finds it right; a failure goes into `notes`.

    `names` are the activations to cache, `earliest` is the first position to be read, and `reach`
    is how many of a prompt's last tokens will be edited. What is `proven` is not checked again.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Prompt],
        names: Sequence[str],
        earliest: int,
        reach: int,
        fast: bool,
        notes: list[str],
        proven: Proven,
    ) -> None:
        self._model, self._prompts, self._reach, self._notes = model, prompts, reach, notes
        self._proven = proven
        residuals = [hook_name("resid_post", layer) for layer in range(model.n_layers)]
        self.names = list(dict.fromkeys([*names, *residuals] if reach else names))
        self._earliest = min(earliest, min(len(prompt.tokens) for prompt in prompts) - reach)
        self._n_slots = max(len(prompt.option_ids) for prompt in prompts)
        self._longest_packed, self._fuses = 0, False
        self._unpacked_kind: type[PlainBatch] = PlainBatch
        # A user's hook may index positions, or carry state from one layer to a later one.
        self._may_hurry = fast and not model.user_points

    def plan(self, rows: Sequence[int], tokens: int) -> Iterator[list[int]]:
        """The rows of each batch. The longest come first, so that lack of memory shows early.

        Leaving out whole batches leaves the others as they were, so a resumed run is exact.
        """
        questions = self._questions(list(filter(self._packs, rows)))
        sizes = {tuple(question): len(self._tree(question).tokens) for question in questions}
        for alike in _grouped(sorted(sizes, key=sizes.__getitem__, reverse=True), len):
            while alike:
                count = max(1, tokens // sizes[alike[0]])
                chosen, alike = alike[:count], alike[count:]
                yield [row for question in chosen for row in question]
        unpacked = sorted((r for r in rows if not self._packs(r)), key=self._length, reverse=True)
        for same_length in _grouped(unpacked, self._length):
            count = max(1, tokens // self._length(same_length[0]))
            for start in range(0, len(same_length), count):
                yield same_length[start : start + count]

    def batch(self, rows: Sequence[int]) -> Batch:
        """Not yet run. `rows` must be one of the plan's batches, or a single row."""
        if self._packs(rows[0]):
            return self._packed(rows, self._fuses)
        return self._unpacked(self._unpacked_kind, rows)

    def _length(self, row: int) -> int:
        return len(self._prompts[row].tokens)

    def _packs(self, row: int) -> bool:
        return self._length(row) <= self._longest_packed

    def _questions(self, rows: Sequence[int]) -> list[list[int]]:
        return _grouped(rows, lambda row: row - self._prompts[row].rotation)

    def _tree(self, rows: Sequence[int]) -> Tree:
        return Tree([self._prompts[row] for row in rows], self._trunk.length)

    def _packed(self, rows: Sequence[int], fused: bool) -> Batch:
        prompts = [self._prompts[row] for row in rows]
        trees = [self._tree(question) for question in self._questions(rows)]
        return PackedBatch(self._model, prompts, self._n_slots, self._trunk, trees, fused)

    def _unpacked(self, kind: type[PlainBatch], rows: Sequence[int]) -> Batch:
        return kind(self._model, [self._prompts[row] for row in rows], self._n_slots)

    def try_packing(self) -> None:
        if not (self._may_hurry and self._model.is_bridge):
            return
        window = _window(self._model)
        rows = [row for row in range(len(self._prompts)) if self._length(row) < window]
        if skipped := len(self._prompts) - len(rows):
            self._notes.append(
                f"{skipped} prompts reach past the model's sliding window, so they ran unpacked, "
                "which is slower but exact."
            )
        if not rows:
            return
        longest = max(reversed(rows), key=self._length)
        may_fuse = all("resid" in name for name in self.names) and _can_fuse(self._model)
        columns = zip(*(prompt.tokens for prompt in self._prompts), strict=False)
        shared = [column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns)]
        opening, proven = shared[: min(self._earliest, window - 1)], self._proven
        is_proven = self._length(longest) <= proven.length and 0 < self._reach <= proven.reach
        if is_proven and (may_fuse or not proven.fused):
            self._trunk = Trunk(self._model, opening)
            self._longest_packed, self._fuses = proven.length, proven.fused
            return
        question = next(question for question in self._questions(rows) if longest in question)
        # The longest goes last in its tree, where its place differs most from its position.
        question.sort(key=longest.__eq__)
        expected, trunk = self._sample(self._unpacked(PlainBatch, [longest])), None
        for fused in (True, False) if may_fuse else (False,):
            try:
                self._trunk = trunk = trunk or Trunk(self._model, opening)
                problem = self._mismatch(self._sample(self._packed(question, fused)), expected)
            except Exception as error:
                problem = _failure(error)
            if not problem:
                self._longest_packed, self._fuses = self._length(longest), fused
                if self._reach:
                    proven.length, proven.reach = self._longest_packed, self._reach
                    proven.fused = fused
                return
        self._notes.append(f"Packing {problem}, so a slower, exact path was used.")

    def try_replay(self) -> None:
        """For the prompts that are not packed."""
        row = max(range(len(self._prompts)), key=self._length)
        if not (self._may_hurry and self._reach) or self._packs(row):
            return
        kind = ResumedBatch if self._model.is_bridge else CachedBatch
        expected = self._sample(self._unpacked(PlainBatch, [row]))
        try:
            problem = self._mismatch(self._sample(self._unpacked(kind, [row])), expected)
        except Exception as error:
            problem = _failure(error)
        if problem:
            self._notes.append(f"Replay {problem}, so a slower, exact path was used.")
        else:
            self._unpacked_kind = kind

    def _mismatch(self, sample: Sample, expected: Sample) -> str | None:
        # An effect is a difference of two rounded values, so it is the less precise.
        tolerances = (0.08, 0.3) if self._model.is_coarse else (1e-3, 1e-2)
        for fast_parts, plain_parts, tolerance in zip(sample, expected, tolerances, strict=True):
            for fast, plain in zip(fast_parts, plain_parts, strict=True):
                if not (fast - plain).norm() <= tolerance * plain.norm():
                    return "gives other results than a plain pass on this model"
        return None

    def _sample(self, batch: Batch) -> Sample:
        """Of its last prompt. Logits are centred, or a common offset would hide any error."""
        logits = batch.run(self.names)[-1].float().cpu()
        values = [batch.read(name, batch.lengths[:, None] - 1)[-1].cpu() for name in self.names]
        # Also late, since a block may borrow keys and values from one that a replay skips.
        depth, effects = self._model.n_layers, []
        for layer in sorted({(depth - 1) // 2, max(depth - 2, 0)}) if self._reach else ():
            nudged = batch.rerun(batch.editing([_Nudge([layer], self._reach)])[0])
            effect = nudged[0, -1].float().cpu() - logits
            effects.append(effect - effect.mean())
        return [*values, logits - logits.mean()], effects


class _Nudge(Place):
    def shift(self, layer: int, residual: Residual, n_options: Counts, state: State) -> Residual:
        return 0.5 * residual.roll(1, -1)


def _failure(error: Exception) -> str:
    """An architecture may refuse a fast path in any way it likes."""
    if isinstance(error, KappaLensError):
        raise error
    if is_out_of_memory(error):
        return "ran out of memory"
    return f"fails ({type(error).__name__}) on this model"


def _window(model: Model) -> int:
    """A 4D mask overrides a sliding window without a word, so longer prompts go unpacked."""
    config = model.raw.original_model.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "window_size")]
    return min(filter(None, windows), default=model.raw.cfg.n_ctx + 1)


def _can_fuse(model: Model) -> bool:
    wrapped = model.raw.original_model
    return (
        getattr(wrapped, "_supports_sdpa", False)
        and not getattr(wrapped.config.get_text_config(), "attn_logit_softcapping", None)
        # Other kinds of attention copy their weights, so the wrapped module may be out of date.
        and all(
            type(getattr(block, "attn", None)).__name__ == "PositionEmbeddingsAttentionBridge"
            for block in model.raw.blocks
        )
    )


def _grouped(items: Sequence[Any], key: Callable[[Any], Hashable]) -> list[list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
