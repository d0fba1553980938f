"""Choose the fastest layout that gives a plain pass's results, and divide prompts into batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

from kappa_lens.data.prompts import Prompt
from kappa_lens.engine.batches.batch import Batch
from kappa_lens.engine.batches.checks import describe_failure, describe_mismatch, take_samples
from kappa_lens.engine.batches.grouping import grouped, in_batches, trees_of
from kappa_lens.engine.batches.packed import PackedBatch, SharedPrefix
from kappa_lens.engine.batches.unpacked import CachedBatch, PlainBatch, ResumedBatch
from kappa_lens.engine.fast_paths import can_fuse
from kappa_lens.engine.model import Model
from kappa_lens.engine.user_hooks.survey import HOOKS_DIFFER, obstacle_in_hooks
from kappa_lens.probing.activations import hook_name

_NO_REPLAY = "Under your hooks only packed prompts can be replayed"


@dataclass(frozen=True)
class _RowLayout:
    """A way to run prompts that are not packed. The default is a plain pass."""

    kind: type[PlainBatch] = PlainBatch
    shares: bool = False  # and so takes rows of unequal lengths
    fused: bool = False


@dataclass
class VerifiedLimits:
    """Packed replays of `span` tokens have matched plain ones on a prompt of this `length`.

    `hook_obstacles` has what the surveys of a user's hooks found, by whether they were for replays.
    """

    length: int = 0
    span: int = 0
    fused: bool = False
    hook_obstacles: dict[bool, str | None] = field(default_factory=dict)


class BatchPlanner:
    """Lays out one list of prompts.

    To use the fast paths, first call `survey_hooks`, `try_packing` and `try_rows`, in that order.

    Args:
        names: The activations to cache.
        earliest: The first position that will be read.
        span: How many of a prompt's last tokens will be replayed; 0 for none.
        fast: False allows only the plain path.
        notes: Gains a note for each fast path that fails its check.
        verified: What earlier planners for this model have checked, and need not be again.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Prompt],
        *,
        names: Sequence[str],
        earliest: int,
        span: int,
        fast: bool,
        notes: list[str],
        verified: VerifiedLimits,
    ) -> None:
        self._model = model
        self._prompts = prompts
        self._span = span
        self._notes = notes
        self._verified = verified
        residuals = [hook_name("resid_post", layer) for layer in range(model.n_layers)]
        self.names = list(dict.fromkeys([*names, *residuals] if span else names))
        self._earliest = min(earliest, min(len(prompt.tokens) for prompt in prompts) - span)
        self._n_slots = max(len(prompt.option_ids) for prompt in prompts)
        self._allows_fast_paths = fast
        # A user's hooks see whole prompts with no padding, so each batch then has one length.
        self._is_hooked = bool(model.user_points)
        self._longest_packed = 0
        self._fuses_packed = False
        self._row_layout = _RowLayout()

    def plan(self, rows: Sequence[int], tokens: int) -> Iterator[list[int]]:
        """Divide the rows into batches of about that many tokens.

        Leaving out whole batches leaves the others as they were, so a resumed run is exact.
        """
        if not self._is_hooked:
            yield from self._plan(rows, tokens)
            return
        for alike in self._by_length(rows):
            yield from self._plan(alike, tokens)

    def _plan(self, rows: Sequence[int], tokens: int) -> Iterator[list[int]]:
        trees = grouped(list(filter(self._is_packed, rows)), self._trees.__getitem__)
        yield from in_batches(trees, self._count_nodes, tokens)
        unpacked = [row for row in rows if not self._is_packed(row)]
        if not self._row_layout.shares:
            for alike in self._by_length(unpacked):
                yield from in_batches([[row] for row in alike], self._padded_size, tokens)
            return
        # About half of a question's tokens are repeats, which cost little.
        parts = []
        for question in self._by_question(unpacked):
            step = max(1, 4 * tokens // max(map(self._length, question)))
            parts += [question[start : start + step] for start in range(0, len(question), step)]
        yield from in_batches(parts, self._padded_size, 2 * tokens)

    def batch(self, rows: Sequence[int]) -> Batch:
        """Lay out one of the plan's batches, or a single row. It has not yet run."""
        if self._is_packed(rows[0]):
            return self._packed(grouped(rows, self._trees.__getitem__), self._fuses_packed)
        return self._unpacked(rows, self._row_layout)

    def plain_batch(self, rows: Sequence[int]) -> Batch:
        """Lay out a batch again, after a user's hook has failed a check on its fast path."""
        self._note_whole_passes(HOOKS_DIFFER)
        return self._unpacked(rows, _RowLayout())

    def survey_hooks(self) -> None:
        """Rule out the fast paths if a user's hook is of a kind that they cannot serve."""
        if not self._allows_fast_paths:
            return
        obstacles, for_replay = self._verified.hook_obstacles, self._span > 0
        if for_replay not in obstacles:
            longest = max(self._prompts, key=lambda prompt: len(prompt.tokens))
            obstacles[for_replay] = obstacle_in_hooks(self._model, longest, for_replay)
        if obstacle := obstacles[for_replay]:
            self._allows_fast_paths = False
            self._note_whole_passes(obstacle)

    def try_packing(self) -> None:
        """Pack the prompts into prefix trees, if that matches a plain pass on the longest."""
        model, verified = self._model, self._verified
        rows = self._packable_rows
        if not rows:
            return
        longest = max(reversed(rows), key=self._length)
        opening = self._shared_opening()
        is_verified = self._length(longest) <= verified.length and 0 < self._span <= verified.span
        if is_verified and (self._may_fuse or not verified.fused):
            self._prefix = SharedPrefix(model, opening)
            self._longest_packed = verified.length
            self._fuses_packed = verified.fused
            return

        tree = self._tree_ending_in(longest, rows, len(opening))
        expected = take_samples(self._unpacked([longest], _RowLayout()), self.names, self._span)
        prefix = None
        problems: list[str] = []
        for fused in (True, False) if self._may_fuse else (False,):
            try:
                self._prefix = prefix = prefix or SharedPrefix(model, opening)
                found = take_samples(self._packed([tree], fused), self.names, self._span)
                problem = describe_mismatch(model, found[-1:], expected)
            except Exception as error:
                problem = describe_failure(error)
            if not problem:
                self._accept_packing(self._length(longest), fused)
                if problems:
                    self._note_slower("Fused attention", problems[0])
                return
            problems.append(problem)
        self._note_slower("Packing", problems[-1])

    def try_rows(self) -> None:
        """Choose the fastest layout that matches a plain pass for the prompts left unpacked."""
        rows = [row for row in range(len(self._prompts)) if not self._is_packed(row)]
        if not (self._allows_fast_paths and rows):
            return
        # The longest tries any sliding window, and the shortest tries the padding.
        extremes = list(dict.fromkeys([max(rows, key=self._length), min(rows, key=self._length)]))
        if self._is_hooked:  # which allows no padding, so another rotation tries the sharing
            extremes = next(alike for alike in self._by_question(rows) if extremes[0] in alike)[:2]
        expected = []
        for row in extremes:
            expected += take_samples(self._unpacked([row], _RowLayout()), self.names, self._span)

        layouts, problem = self._row_layouts(), None
        for layout in layouts:
            tried = extremes if layout.shares else extremes[:1]
            try:
                found = take_samples(self._unpacked(tried, layout), self.names, self._span)
                mismatch = describe_mismatch(self._model, found, expected)
            except Exception as error:
                mismatch = describe_failure(error)
            if not mismatch:
                self._row_layout = layout
                break
            problem = mismatch

        if self._is_hooked:
            if not self._row_layout.kind.resumes:
                self._note_whole_passes(HOOKS_DIFFER if self._could_replay(rows) else _NO_REPLAY)
        elif self._row_layout.kind is not layouts[0].kind:
            self._note_slower("Replay", problem)
        elif not self._row_layout.shares:
            self._note_slower("Sharing the prompts' beginnings", problem)
        elif self._row_layout.fused != layouts[0].fused:
            self._note_slower("Fused attention", problem)

    def _note_slower(self, fast_path: str, problem: str | None) -> None:
        if not self._is_hooked:
            self._notes.append(f"{fast_path} {problem}, so a slower, exact path was used.")

    def _note_whole_passes(self, cause: str) -> None:
        if self._span:
            self._notes.append(f"{cause}, so each edit took a whole pass. That is slow but exact.")

    def _could_replay(self, rows: Sequence[int]) -> bool:
        """Tell whether those rows have a replay that serves a user's hooks."""
        return not self._model.is_bridge or set(rows) <= set(self._packable_rows)

    @cached_property
    def _packable_rows(self) -> list[int]:
        model = self._model
        if not self._allows_fast_paths or model.config is None or _is_recurrent(model):
            return []
        window = _attention_window(model)
        rows = [row for row in range(len(self._prompts)) if self._length(row) < window]
        if n_skipped := len(self._prompts) - len(rows):
            self._notes.append(
                f"{n_skipped} prompts reach past the model's sliding window, so they ran unpacked, "
                "which is slower but exact."
            )
        return rows

    def _shared_opening(self) -> list[int]:
        """Return the tokens that every prompt begins with, up to the first that will be read."""
        if self._is_hooked:  # the hooks would take it for a prompt
            return []
        columns = zip(*(prompt.tokens for prompt in self._prompts), strict=False)
        shared = takewhile(lambda column: len(set(column)) == 1, columns)
        limit = min(self._earliest, _attention_window(self._model) - 1)
        return [column[0] for column in shared][:limit]

    def _tree_ending_in(self, row: int, rows: Sequence[int], prefix_length: int) -> list[int]:
        """Return the rows of that row's tree.

        It goes last, where its place in the tree differs most from its position.
        """
        question = next(question for question in self._by_question(rows) if row in question)
        width = self._model.description["d_model"]
        trees = trees_of(self._prompts, question, prefix_length, width)
        tree = next(tree for tree, _ in trees if row in tree)
        return [*(other for other in tree if other != row), row]

    def _accept_packing(self, length: int, fused: bool) -> None:
        self._longest_packed = length
        self._fuses_packed = fused
        if self._span:
            self._verified.length = length
            self._verified.span = self._span
            self._verified.fused = fused

    def _row_layouts(self) -> list[_RowLayout]:
        """List the layouts to try, the fastest first."""
        kind = PlainBatch
        if self._span and not self._model.is_bridge:
            kind = CachedBatch
        # Its pass that stops before the suffix would show a user's hooks a false last token.
        elif self._span and self._model.cache_argument and not self._is_hooked:
            kind = ResumedBatch
        layouts = [_RowLayout(kind, shares=True, fused=True)] if self._may_fuse else []
        layouts.append(_RowLayout(kind, shares=True))
        if self._span:
            layouts += [_RowLayout(kind), _RowLayout(PlainBatch, shares=True)]
        return layouts

    @cached_property
    def _may_fuse(self) -> bool:
        if any(".attn." in str(point.name) for point in self._model.user_points):
            return False
        reads_stream = all("resid" in name for name in self.names)
        return self._model.config is not None and reads_stream and can_fuse(self._model.raw)

    @cached_property
    def _trees(self) -> dict[int, tuple[int, int]]:
        """For each packed row, its tree's first row and number of nodes."""
        width = self._model.description["d_model"]
        packed = list(filter(self._is_packed, range(len(self._prompts))))
        found: dict[int, tuple[int, int]] = {}
        for question in self._by_question(packed):
            for tree, n_nodes in trees_of(self._prompts, question, self._prefix.length, width):
                found |= dict.fromkeys(tree, (tree[0], n_nodes))
        return found

    def _packed(self, trees: Sequence[Sequence[int]], fused: bool) -> Batch:
        batch = PackedBatch(
            self._model, self._prompts, trees, self._n_slots, prefix=self._prefix, fused=fused
        )
        batch.earliest = self._earliest
        return batch

    def _unpacked(self, rows: Sequence[int], layout: _RowLayout) -> Batch:
        shares, fused = layout.shares, layout.fused
        batch = layout.kind(
            self._model, self._prompts, rows, self._n_slots, shares=shares, fused=fused
        )
        batch.earliest = self._earliest
        return batch

    def _length(self, row: int) -> int:
        return len(self._prompts[row].tokens)

    def _is_packed(self, row: int) -> bool:
        return self._length(row) <= self._longest_packed

    def _count_nodes(self, tree: Sequence[int]) -> int:
        return self._trees[tree[0]][1]

    def _padded_size(self, rows: Sequence[int]) -> int:
        return len(rows) * max(map(self._length, rows))

    def _by_question(self, rows: Sequence[int]) -> list[list[int]]:
        questions = grouped(rows, lambda row: row - self._prompts[row].rotation)
        if self._is_hooked:  # a question's rotations may differ by a token
            return [alike for question in questions for alike in self._by_length(question)]
        return questions

    def _by_length(self, rows: Sequence[int]) -> list[list[int]]:
        return grouped(sorted(rows, key=self._length, reverse=True), self._length)


def _attention_window(model: Model) -> int:
    """Return the length from which prompts go unpacked.

    A tree's mask would silently override a sliding window.
    """
    config = model.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "window_size")]
    return min(filter(None, windows), default=model.raw.cfg.n_ctx + 1)


def _is_recurrent(model: Model) -> bool:
    """Tell whether some layers mix positions by recurrence or convolution, which ignore a mask."""
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return any(kind in ("linear_attention", "conv", "mamba") for kind in kinds)
