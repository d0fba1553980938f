"""Patching and interchange between rotations equal hooks written by hand."""

from dataclasses import replace

import pytest
import scipy.linalg
import tiny
import torch
from causal import by_hand
from torch.testing import assert_close

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore:.*(sliding window|exact path|One question)")
QUESTIONS = tiny.questions(4)[2:]  # two and four options, of unequal lengths
QUIET = {"split": None, "progress": False}
CLOSE = {"atol": 1e-5, "rtol": 2e-3}


def pairs_of(model, questions=QUESTIONS):
    prompts = kl.collect(model, questions, progress=False).prompts
    for prompt in prompts:
        rotations = [other for other in prompts if other.question.id == prompt.question.id]
        yield prompt, rotations[(prompt.rotation + 1) % len(rotations)]


def shift(model, probes, prompt, donor, hook):
    after, before = (by_hand.readers(model, probes, prompt, hooks) for hooks in ([hook], []))
    return (after - before)[:, donor.answer] - (after - before)[:, prompt.answer]


def runs_of(model, prompt):
    options, last = by_hand.option_tokens(model.tokenizer, prompt), len(prompt.tokens) - 1
    lengths = (len(model.tokenizer.decode(prompt.tokens[:n])) for n in range(last))
    first = list(lengths).index(prompt.text.index("(A)"))
    starts = [first, *(run[-1] + 1 for run in options)]
    return {
        "question": [range(first)],
        "labels": [range(start, run[0]) for start, run in zip(starts, options, strict=False)],
        "options": options,
        "options_by_text": [options[prompt.order.index(n)] for n in range(len(options))],
        "ending": [range(starts[-1], last)],
        "last": [[last]],
    }


def patched(model, probes, layer, role, questions=QUESTIONS):
    name, shifts = f"blocks.{layer}.hook_resid_post", []
    for prompt, donor in pairs_of(model, questions):
        ours, theirs = runs_of(model, prompt)[role], runs_of(model, donor)[role]
        sources = [
            n for a, b in zip(ours, theirs, strict=True) for n in by_hand.stretched(b, len(a))
        ]
        values = by_hand.activations(model, donor, name)[sources]
        hook = by_hand.setting(name, [n for run in ours for n in run], values)
        shifts.append(shift(model, probes, prompt, donor, hook))
    return torch.stack(shifts).mean(0)


def found(frame, query, columns=("knowledge", "model")):
    return torch.tensor(frame.query(query)[list(columns)].to_numpy()[0], dtype=torch.float32)


def swapped(model, probes, layer, directions, questions=QUESTIONS):
    name, shifts = f"blocks.{layer}.hook_resid_post", []
    for prompt, donor in pairs_of(model, questions):
        columns = directions[:, : len(prompt.order)]
        basis = torch.tensor(scipy.linalg.orth(columns[:, 1:] - columns[:, :1]))
        ours, theirs = (by_hand.activations(model, p, name)[-1] for p in (prompt, donor))
        hook = by_hand.setting(name, -1, ours + basis @ basis.T @ (theirs - ours))
        shifts.append(shift(model, probes, prompt, donor, hook)[1])
    return torch.stack(shifts).mean(0, keepdim=True)


@pytest.mark.slow
def test_in_every_family(family):
    model, probes = family
    questions = QUESTIONS[:1]
    frame = kl.patch_rotations(model, probes, questions, roles="options", layers=[0, 1], **QUIET)
    assert_close(
        found(frame, "layer == 1"), patched(model, probes, 1, "options", questions), **CLOSE
    )
    frame = kl.interchange(model, probes, questions, layers=[1], **QUIET)
    expected = swapped(model, probes, 1, probes.knowledge.weight[1], questions)
    assert_close(found(frame, "subspace == 'knowledge'", ["model"]), expected, **CLOSE)


def test_every_role(model, probes):
    probes = tiny.best_at(probes, 2)
    frame = kl.patch_rotations(model, probes, QUESTIONS, **QUIET)
    assert len(frame) == 6 * tiny.DEPTH
    for role in frame["role"].unique():
        expected = patched(model, probes, 1, role)
        assert (expected.abs().min() > 5e-5) == (role != "question")
        assert_close(found(frame, f"layer == 1 and role == '{role}'"), expected, **CLOSE)


def test_the_last_token_carries_the_whole_difference_where_it_is_read(model, probes):
    frame = kl.patch_rotations(model, tiny.best_at(probes, 2), QUESTIONS, roles=["last"], **QUIET)
    assert frame["knowledge"][2] == pytest.approx(frame["knowledge_whole"][0], abs=1e-4)
    assert frame["knowledge"].isna().tolist() == [False, False, False, True]
    assert frame["model"][3] == pytest.approx(frame["model_whole"][0], abs=1e-4)
    assert abs(frame["model"][0] - frame["model_whole"][0]) > 1e-3


def test_a_hook_that_tells_rotations_apart_in_the_question_is_followed(model, probes):
    def mark(residual, hook):
        slots = torch.tensor([prompt.answer for prompt in hook.ctx["prompts"]])
        return residual + torch.eye(tiny.WIDTH)[slots][:, None]

    hooks, settings = [("blocks.0.hook_resid_post", mark)], {"roles": ["question"], **QUIET}
    assert not kl.patch_rotations(model, probes, QUESTIONS, **settings)["model"].any()
    frame = kl.patch_rotations(model, probes, QUESTIONS, fwd_hooks=hooks, layers=[0], **settings)
    assert abs(frame["model"][0]) > 1e-3


def test_every_subspace(model, probes):
    frame = kl.interchange(model, probes, QUESTIONS, **QUIET)
    directions = {
        "knowledge": probes.knowledge.weight,
        "prediction": probes.prediction.weight,
        "jacobian": kl.measure_jacobian(model, QUESTIONS, progress=False),
    }
    for name, by_layer in directions.items():
        row = found(frame, f"layer == 2 and subspace == '{name}'", ["model"])
        assert_close(row, swapped(model, probes, 2, by_layer[2]), **CLOSE)
    assert frame["lead"].tolist() == pytest.approx(
        (frame["model"] - frame["random"]).tolist(), abs=1e-6
    )


def test_the_random_swap_has_each_subspaces_norm(model, probes):
    seen = []
    watch = [("blocks.2.hook_resid_pre", lambda value, hook: seen.extend(value[:, -1].clone()))]
    question = replace(QUESTIONS[0], options=["a", "b"], answer=0)
    frame = kl.interchange(model, probes, [question], layers=[1], fwd_hooks=watch, **QUIET)
    before, *after = torch.stack(seen[-14:]).view(7, 2, -1)  # the plain pass, then six swaps
    changes = torch.stack(after) - before
    norms = (changes.norm(dim=-1) / before.norm(dim=-1)).mean(-1)
    assert norms[::2].tolist() == pytest.approx(frame["edit_norm"].tolist(), rel=1e-3)
    assert_close(norms[1::2], norms[::2], **CLOSE)
    assert torch.cosine_similarity(changes[::2], changes[1::2], dim=-1).abs().max() < 0.9


@pytest.mark.parametrize("sweep", [kl.patch_rotations, kl.interchange])
def test_pinned_questions_are_left_out_aloud_and_orders_are_ignored(model, probes, sweep):
    pinned, settings = replace(QUESTIONS[1], pinned=True), {"layers": [2], **QUIET}
    with pytest.warns(kl.KappaLensWarning, match="q3.*left out") as caught:
        frame = sweep(model, probes, [QUESTIONS[0], pinned], **settings)
    assert caught[0].filename == __file__
    once = kl.PromptFormat(orders=1)
    assert frame.equals(sweep(model, probes, QUESTIONS[:1], prompt_format=once, **settings))
    with pytest.raises(kl.KappaLensError, match="Every question is pinned"):
        sweep(model, probes, [pinned], **settings)


def test_an_unknown_role_is_refused(model, probes):
    with pytest.raises(kl.KappaLensError, match="use one of 'question'"):
        kl.patch_rotations(model, probes, QUESTIONS, roles=["answer"])
