"""Lays prompts out for the fastest path that gives the plain path's results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from torch import Tensor

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.steering import Counts, Place, Residual, State
from kappa_lens.engine.batches.batch import Batch
from kappa_lens.engine.batches.grouping import grouped, in_batches, trees_of
from kappa_lens.engine.batches.packed import PackedBatch, SharedPrefix, Tree
from kappa_lens.engine.batches.unpacked import CachedBatch, PlainBatch, ResumedBatch
from kappa_lens.engine.fast_paths import can_fuse
from kappa_lens.engine.model import Model
from kappa_lens.probing.activations import hook_name
from kappa_lens.utils.devices import is_out_of_memory
from kappa_lens.utils.errors import KappaLensError

Sample = tuple[list[Tensor], list[Tensor]]  # what a pass gives, and what nudges then change


@dataclass(frozen=True)
class _Rows:
    """A way to run prompts that are not packed."""

    kind: type[PlainBatch] = PlainBatch
    shares: bool = False  # and so takes rows of unequal lengths
    fused: bool = False


@dataclass
class VerifiedLimits:
    """Packed replays have matched plain ones on a prompt of this `length`, with that `reach`."""

    length: int = 0
    reach: int = 0
    fused: bool = False


class BatchPlanner:
    """A fast path is used once its `try_` method finds it right; a failure goes into `notes`.

    `names` are the activations to cache, `earliest` is the first position to be read, and `reach`
    is how many of a prompt's last tokens will be edited. What is `verified` is not checked again.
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
        verified: VerifiedLimits,
    ) -> None:
        self._model, self._prompts, self._reach, self._notes = model, prompts, reach, notes
        self._verified = verified
        residuals = [hook_name("resid_post", layer) for layer in range(model.n_layers)]
        self.names = list(dict.fromkeys([*names, *residuals] if reach else names))
        self._earliest = min(earliest, min(len(prompt.tokens) for prompt in prompts) - reach)
        self._n_slots = max(len(prompt.option_ids) for prompt in prompts)
        self._longest_packed, self._fuses = 0, False
        self._rows = _Rows()
        # A user's hook may index positions, or carry state from one layer to a later one.
        self._may_hurry = fast and not model.user_points

    def plan(self, rows: Sequence[int], tokens: int) -> Iterator[list[int]]:
        """The rows of each batch.

        Leaving out whole batches leaves the others as they were, so a resumed run is exact.
        """
        trees = grouped(list(filter(self._packs, rows)), self._trees.__getitem__)
        yield from in_batches(trees, lambda tree: self._trees[tree[0]][1], tokens)
        unpacked = [row for row in rows if not self._packs(row)]
        if not self._rows.shares:
            for alike in grouped(sorted(unpacked, key=self._length, reverse=True), self._length):
                yield from in_batches([[row] for row in alike], self._padded_size, tokens)
            return
        # About half of a question's tokens are repeats, which cost little.
        parts = []
        for question in self._questions(unpacked):
            step = max(1, 4 * tokens // max(map(self._length, question)))
            parts += [question[start : start + step] for start in range(0, len(question), step)]
        yield from in_batches(parts, self._padded_size, 2 * tokens)

    def batch(self, rows: Sequence[int]) -> Batch:
        """Not yet run. `rows` must be one of the plan's batches, or a single row."""
        if self._packs(rows[0]):
            return self._packed(grouped(rows, self._trees.__getitem__), self._fuses)
        return self._unpacked(self._rows, rows)

    def _length(self, row: int) -> int:
        return len(self._prompts[row].tokens)

    def _packs(self, row: int) -> bool:
        return self._length(row) <= self._longest_packed

    def _padded_size(self, rows: Sequence[int]) -> int:
        return len(rows) * max(map(self._length, rows))

    def _questions(self, rows: Sequence[int]) -> list[list[int]]:
        return grouped(rows, lambda row: row - self._prompts[row].rotation)

    @cached_property
    def _trees(self) -> dict[int, tuple[int, int]]:
        """For each packed row, its tree's first row and number of nodes."""
        width = self._model.description["d_model"]
        found: dict[int, tuple[int, int]] = {}
        for question in self._questions(list(filter(self._packs, range(len(self._prompts))))):
            for tree, nodes in trees_of(self._prompts, question, self._trunk.length, width):
                found |= dict.fromkeys(tree, (tree[0], nodes))
        return found

    def _packed(self, trees: Sequence[Sequence[int]], fused: bool) -> Batch:
        by_tree = [[self._prompts[row] for row in rows] for rows in trees]
        prompts = [prompt for some in by_tree for prompt in some]
        built = [Tree(some, self._trunk.length) for some in by_tree]
        return PackedBatch(self._model, prompts, self._n_slots, self._trunk, built, fused)

    def _unpacked(self, way: _Rows, rows: Sequence[int]) -> Batch:
        prompts = [self._prompts[row] for row in rows]
        return way.kind(self._model, prompts, self._n_slots, way.shares, way.fused)

    @property
    def _may_fuse(self) -> bool:
        reads_stream = all("resid" in name for name in self.names)
        return self._model.config is not None and reads_stream and can_fuse(self._model.raw)

    def try_packing(self) -> None:
        if not self._may_hurry or self._model.config is None or _is_recurrent(self._model):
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
        longest, may_fuse = max(reversed(rows), key=self._length), self._may_fuse
        columns = zip(*(prompt.tokens for prompt in self._prompts), strict=False)
        shared = [column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns)]
        opening, verified = shared[: min(self._earliest, window - 1)], self._verified
        is_proven = self._length(longest) <= verified.length and 0 < self._reach <= verified.reach
        if is_proven and (may_fuse or not verified.fused):
            self._trunk = SharedPrefix(self._model, opening)
            self._longest_packed, self._fuses = verified.length, verified.fused
            return
        question = next(question for question in self._questions(rows) if longest in question)
        trees = trees_of(self._prompts, question, len(opening), self._model.description["d_model"])
        # The longest goes last in its tree, where its place differs most from its position.
        tree = sorted(next(tree for tree, _ in trees if longest in tree), key=longest.__eq__)
        expected, trunk = self._samples(self._unpacked(_Rows(), [longest])), None
        for fused in (True, False) if may_fuse else (False,):
            try:
                self._trunk = trunk = trunk or SharedPrefix(self._model, opening)
                problem = self._mismatch(self._samples(self._packed([tree], fused))[-1:], expected)
            except Exception as error:
                problem = _failure(error)
            if not problem:
                self._longest_packed, self._fuses = self._length(longest), fused
                if self._reach:
                    verified.length, verified.reach = self._longest_packed, self._reach
                    verified.fused = fused
                return
        self._notes.append(f"Packing {problem}, so a slower, exact path was used.")

    def try_rows(self) -> None:
        """For the prompts that are not packed: sharing their beginnings, and replay."""
        rows = [row for row in range(len(self._prompts)) if not self._packs(row)]
        if not (self._may_hurry and rows):
            return
        replaying = ResumedBatch if self._model.is_bridge else CachedBatch
        has_cache = not self._model.is_bridge or self._model.cache_argument
        kind = replaying if self._reach and has_cache else PlainBatch
        ways = [_Rows(kind, True, True)] if self._may_fuse else []
        ways.append(_Rows(kind, True))
        if self._reach:
            ways += [_Rows(kind), _Rows(PlainBatch, True)]
        # The longest tries any window, and the shortest the padding.
        ends = list(dict.fromkeys(end(rows, key=self._length) for end in (max, min)))
        expected, problem = [], None
        for row in ends:
            expected += self._samples(self._unpacked(_Rows(), [row]))
        for way in ways:
            try:
                found = self._samples(self._unpacked(way, ends if way.shares else ends[:1]))
                mismatch = self._mismatch(found, expected)
            except Exception as error:
                mismatch = _failure(error)
            if not mismatch:
                self._rows = way
                break
            problem = mismatch
        if self._rows.kind is not kind or not self._rows.shares:
            lost = "Replay" if self._rows.kind is not kind else "Sharing the prompts' beginnings"
            self._notes.append(f"{lost} {problem}, so a slower, exact path was used.")

    def _mismatch(self, samples: Sequence[Sample], expected: Sequence[Sample]) -> str | None:
        # An effect is a difference of two rounded values, so it is the less precise.
        tolerances = (0.08, 0.3) if self._model.is_low_precision else (1e-3, 1e-2)
        for sample, wanted in zip(samples, expected, strict=False):
            for fast_parts, plain_parts, tolerance in zip(sample, wanted, tolerances, strict=True):
                for fast, plain in zip(fast_parts, plain_parts, strict=True):
                    if not (fast - plain).norm() <= tolerance * plain.norm():
                        return "gives other results than a plain pass on this model"
        return None

    def _samples(self, batch: Batch) -> list[Sample]:
        """One a prompt. Logits are centred, or a common offset would hide any error."""
        logits = batch.run(self.names).float().cpu()
        values = [batch.read(name, batch.lengths[:, None] - 1).cpu() for name in self.names]
        values.append(logits - logits.mean(1, keepdim=True))
        # Also late, since a block may borrow keys and values from one that a replay skips.
        depth, effects = self._model.n_layers, []
        for layer in sorted({(depth - 1) // 2, max(depth - 2, 0)}) if self._reach else ():
            nudged = batch.rerun(batch.editing([_Nudge([layer], self._reach)])[0])
            effect = nudged[0].float().cpu() - logits
            effects.append(effect - effect.mean(1, keepdim=True))
        rows = range(len(logits))
        return [([part[row] for part in values], [part[row] for part in effects]) for row in rows]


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
    config = model.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "window_size")]
    return min(filter(None, windows), default=model.raw.cfg.n_ctx + 1)


def _is_recurrent(model: Model) -> bool:
    """Whether some layers mix positions by recurrence or convolution, which no mask can steer."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return any(kind in ("linear_attention", "conv", "mamba") for kind in kinds)
