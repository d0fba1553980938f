"""The speed table's rows on the time that a generated token takes."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from measuring import Row, timed

import kappa_lens as kl
from kappa_lens.engine import generation
from kappa_lens.engine.model import Model

_NEW_TOKENS, _ROUNDS = 16, 15
_FILLER = "The ferry left late.\n"
_QUESTION = "Which is a fruit?\n(A) bus\n(B) fig\n(C) hat\nAnswer: ("


def rows(ours: Any, plain: Any, questions: Sequence[kl.Question]) -> Iterator[Row]:
    activations = kl.collect(ours, questions, cache=False, progress=False)
    probes = kl.fit_probes(activations, progress=False)
    first = 2 * ours.cfg.n_layers // 3
    edits = {
        "KAPPA": kl.fit_kappa(probes, layers=range(first, first + 3), alpha=3),
        "portable KAPPA": kl.fit_portable(ours, progress=False),
    }
    assert edits["portable KAPPA"].layers, "an empty edit would cost nothing"
    filler, question = map(ours.tokenizer.encode, (_FILLER, _QUESTION))
    for length in (100, 10_000):
        yield from _under_edits(plain, edits, (filler * length + question)[-length:])
    yield _our_loop(ours, plain, question)


@torch.no_grad()
def _under_edits(plain: Any, edits: dict[str, kl.Edit], prompt: list[int]) -> Iterator[Row]:
    """Each round writes the first tokens of a reply, over a copy of the prompt's cache."""
    tokens = torch.tensor([prompt], device=plain.device)
    kappa, portable = edits.values()
    with kappa.applied(plain, at=len(prompt) - 1), portable.applied(plain):
        cache = plain(tokens[:, :-1], logits_to_keep=1).past_key_values

    def write(edit: kl.Edit | None) -> float:
        past = copy.deepcopy(cache)
        with edit.applied(plain) if edit else nullcontext():
            return timed(partial(_generate, plain, tokens, past_key_values=past))[1]

    unedited, *edited = _best_times([partial(write, edit) for edit in (None, kappa, portable)])
    for name, seconds in zip(edits, edited, strict=True):
        work = f"A token's time under {name}, after {len(prompt):,}"
        yield work, "Unedited", f"{seconds / unedited:.2f}×", f"the best of {_ROUNDS}"


def _our_loop(ours: Any, plain: Any, prompt: list[int]) -> Row:
    tokens = torch.tensor([prompt], device=plain.device)
    writers = [
        partial(generation.continue_greedily, Model(ours), [prompt], _NEW_TOKENS, None),
        partial(_generate, plain, tokens),
        partial(ours.generate, tokens, _NEW_TOKENS, False, do_sample=False, verbose=False),
    ]
    with patch.object(generation, "end_tokens", return_value=set()):  # so all write as much
        own, theirs, bridge = _best_times([lambda w=write: timed(w)[1] for write in writers])
    notes = f"the Bridge's own `generate` takes {bridge / theirs:.2f}×"
    return "A token's time in `kl.generate`", "Hugging Face", f"{own / theirs:.2f}×", notes


def _generate(plain: Any, tokens: torch.Tensor, **settings: Any) -> None:
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    plain.generate(tokens, do_sample=False, **lengths, **settings)


def _best_times(timers: Sequence[Callable[[], float]]) -> list[float]:
    """Taking turns, and the best of several, keep a busy moment from deciding the ratio."""
    rounds = [[timer() for timer in timers] for _ in range(_ROUNDS)]
    return list(map(min, zip(*rounds, strict=True)))
