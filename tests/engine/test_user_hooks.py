"""The fast paths under a user's hooks, against one plain pass for each prompt and edit."""

import itertools
import warnings

import pytest
import tiny
import torch

import kappa_lens as kl
from kappa_lens.engine import Engine
from kappa_lens.engine.batches import planner
from kappa_lens.engine.model import Model

VECTOR = torch.linspace(-1, 1, tiny.WIDTH)
ENCODER = torch.randn(tiny.WIDTH, 128, generator=torch.Generator().manual_seed(0)) / 8
RESIDUALS = [f"blocks.{layer}.hook_resid_post" for layer in range(tiny.DEPTH)]
LATE = RESIDUALS[2]


def in_place(index, change):
    def hook_function(activation, hook):
        activation[index] = change(activation)

    return hook_function


def everywhere(function):
    return [(name, function) for name in RESIDUALS]


def counting():
    """It tells the layers apart by counting its calls, and so breaks if one is skipped."""
    calls = itertools.count()
    return everywhere(lambda x, hook: x * (1 + 0.2 * (next(calls) % tiny.DEPTH)))


def carrying():
    """An early hook changes the stream, and leaves a value for a late one."""
    carried = []

    def early(x, hook):
        carried[:] = [x.clone()]
        return x * 0.9

    return [(RESIDUALS[0], early), (LATE, lambda x, hook: x + carried[0])]


def for_one_question(change):
    """It passes the check on the longest prompt, so only the check of every batch can catch it."""

    def hook_function(x, hook):
        rows = [row for row, p in enumerate(hook.ctx["prompts"]) if p.question.id == "q1"]
        changed = x * 0.9
        changed[rows] = change(x[rows], [hook.ctx["prompts"][row] for row in rows])
        return changed

    return [(LATE, hook_function)]


def spread_back_slightly(x, hook):
    x[:, -9:-2] += 1e-3 * x[:, -1:]


def by_rotation(x, prompts):
    return x + torch.tensor([p.rotation for p in prompts])[:, None, None] * VECTOR


LAST, AFTER_FIRST = (slice(None), -1), (slice(None), slice(1, None))
FAST = {
    "scale an MLP": lambda: [("blocks.2.hook_mlp_out", lambda x, hook: x * 0.5)],
    "scale before the edit": lambda: [("blocks.0.hook_mlp_out", lambda x, hook: x * 0.5)],
    "scale the embedding": lambda: [("hook_embed", lambda x, hook: x * 0.5)],
    "scale neurons": lambda: [("blocks.3.mlp.hook_post", lambda x, hook: x * 2)],
    "ablate a head": lambda: [
        ("blocks.2.attn.hook_z", in_place((..., 1, slice(None)), lambda x: 0))
    ],
    "ablate a head at the last token": lambda: [
        ("blocks.2.attn.hook_z", in_place((*LAST, 1), lambda x: 0))
    ],
    "add at every layer": lambda: everywhere(lambda x, hook: x + VECTOR),
    "add at the last token": lambda: everywhere(in_place(LAST, lambda x: x[LAST] + VECTOR)),
    "add after the first token": lambda: [
        (LATE, in_place(AFTER_FIRST, lambda x: x[AFTER_FIRST] + VECTOR))
    ],
    "two on one point": lambda: [(LATE, lambda x, hook: x + 1), (LATE, lambda x, hook: x * VECTOR)],
    "an autoencoder": lambda: [(LATE, lambda x, hook: (x @ ENCODER).relu() @ ENCODER.T)],
    "count calls": counting,
    "carry a value": carrying,
    "by question": lambda: for_one_question(lambda x, prompts: x + VECTOR),
}
SLOW = {
    "index a position": lambda: [(LATE, in_place((slice(None), 40), lambda x: VECTOR))],
    "from a position on": lambda: [(LATE, in_place((slice(None), slice(40, None)), lambda x: 1))],
    "mix earlier positions": lambda: [(LATE, lambda x, hook: x + 0.1 * x.cumsum(1))],
    "mix all positions": lambda: [(LATE, lambda x, hook: x + x.mean(1, keepdim=True))],
    "mix very slightly": lambda: [(LATE, lambda x, hook: x + 1e-3 * x.roll(1, 1))],
    "copy the last token back": lambda: [(LATE, in_place((slice(None), -2), lambda x: x[LAST]))],
    "spread the last token back": lambda: [
        (LATE, in_place((slice(None), slice(-9, -2)), lambda x: 5 * x[:, -1:]))
    ],
    "spread it back very slightly": lambda: [(LATE, spread_back_slightly)],
    "change the pattern": lambda: [("blocks.2.attn.hook_pattern", lambda x, hook: x * 0.5)],
    "change the logits": lambda: [("unembed.hook_out", lambda x, hook: x * 0.5)],
    "mix in one question": lambda: for_one_question(lambda x, prompts: x + 0.1 * x.cumsum(1)),
    "by rotation in one question": lambda: for_one_question(by_rotation),
}


@pytest.fixture
def edits(probes):
    return [kl.fit_kappa(probes, layers=layers, alpha=3, beta=1) for layers in ([1], [1, 2], [3])]


def plain_logits(model, prompt, hooks, edit):
    """By `Model.run` with no fast path, since that tells the hooks of their prompt."""
    tokens = torch.tensor([prompt.tokens])
    ours = edit.hooks(model, n_options=len(prompt.option_ids)) if edit else ()
    logits, _ = Model(model, hooks).run(
        tokens, prompts=[prompt], hooks=ours, attention_mask=torch.ones_like(tokens)
    )
    return logits[0, -1, list(prompt.option_ids)]


def steered(model, hooks, edits, **format_changes):
    engine = Engine(model, kl.PromptFormat(**format_changes), fwd_hooks=hooks, progress=False)
    prompts = engine.prompts(tiny.questions(6))
    outcomes = engine.steer(prompts, edits, "")
    found = [engine.collect(prompts).option_logits, *(each.option_logits for each in outcomes)]
    return engine, prompts, found


def largest_error(model, hooks, edits, prompts, found):
    return max(
        (row[: len(prompt.option_ids)] - plain_logits(model, prompt, hooks, edit)).abs().max()
        for edit, logits in zip([None, *edits], found, strict=True)
        for prompt, row in zip(prompts, logits, strict=True)
    )


@pytest.mark.parametrize("name", FAST)
def test_hooks_on_single_tokens_keep_the_fast_paths(model, edits, ran, name):
    engine, prompts, found = steered(model, FAST[name](), edits * 5)
    n_tokens = sum(shape.numel() for shape in ran)
    assert engine.notes == []
    assert n_tokens < 3 * sum(len(prompt.tokens) for prompt in prompts)  # and not 16 times
    assert largest_error(model, FAST[name](), edits, prompts, found[:4]) < 1e-4
    assert largest_error(model, [], edits, prompts, found[:4]) > 1e-2


@pytest.mark.parametrize("orders", [None, 1])
@pytest.mark.parametrize("name", SLOW)
def test_other_hooks_give_the_plain_results(model, edits, name, orders):
    engine, prompts, found = steered(model, SLOW[name](), edits, orders=orders)
    assert largest_error(model, SLOW[name](), edits, prompts, found) < 1e-4
    if orders is None:
        assert any("whole pass" in note for note in engine.notes)


@pytest.mark.parametrize("name", ["mix in one question", "by rotation in one question"])
def test_without_the_check_of_every_batch_those_results_are_wrong(model, edits, monkeypatch, name):
    monkeypatch.setattr("kappa_lens.engine.user_hooks.views._CheckedView.finish", lambda _: None)
    _, prompts, found = steered(model, SLOW[name](), edits)
    assert largest_error(model, SLOW[name](), edits, prompts, found) > 1e-2


def test_one_batch_that_falls_back_leaves_the_others_fast(model, edits, ran):
    _, prompts, _ = steered(model, SLOW["mix in one question"](), edits * 5)
    n_tokens = sum(shape.numel() for shape in ran)
    assert n_tokens < 8 * sum(len(prompt.tokens) for prompt in prompts)


@pytest.mark.parametrize("place", [slice(None), slice(-1, None)], ids=["all", "last"])
@pytest.mark.parametrize("name", [RESIDUALS[0], LATE])
def test_a_random_hook_draws_anew_for_every_prompt_and_edit(model, edits, name, place):
    def add_noise(x, hook):
        x[:, place] += torch.randn_like(x[:, place])

    engine, _, (_, first, second) = steered(model, [(name, add_noise)], [edits[2]] * 2)
    assert any("draw at random" in note for note in engine.notes)
    assert ((first - second)[:, 0].abs() > 1e-5).all()


def test_a_hook_that_waits_for_a_threshold_over_the_whole_prompt_is_not_replayed(model, edits):
    def gated(x, hook):
        is_on = (x @ VECTOR).mean(1) > 5 * x[:, -1].norm(dim=-1)  # which no real row reaches
        changed = x * 0.9
        changed[is_on, -1] += VECTOR
        return changed

    engine, _, _ = steered(model, [(LATE, gated)], edits)
    assert any("other positions" in note for note in engine.notes)


def test_a_hook_that_drifts_with_its_calls_is_not_replayed(model, edits):
    calls = itertools.count()
    hooks = [(RESIDUALS[0], lambda x, hook: x * (1 + 1e-3 * next(calls)))]
    engine, _, _ = steered(model, hooks, edits)
    assert any("keep state" in note for note in engine.notes)


def test_a_count_stays_in_step_after_a_fast_path_has_failed(model, edits):
    def hooks():
        return [*counting(), (RESIDUALS[1], in_place((slice(None), 40), lambda x: VECTOR))]

    _, prompts, found = steered(model, hooks(), edits)
    assert largest_error(model, hooks(), edits, prompts, found) < 1e-4


def test_a_hook_that_records_sees_whole_prompts_in_every_pass(model, edits):
    lengths = []

    def record(x, hook):
        lengths.extend((x.shape[1], len(prompt.tokens)) for prompt in hook.ctx["prompts"])

    _, prompts, _ = steered(model, [(LATE, lambda x, hook: x * 0.5), (LATE, record)], edits)
    assert all(seen == whole for seen, whole in lengths)
    assert len(lengths) >= (1 + len(edits)) * len(prompts)


def test_a_pytorch_hook_on_the_last_token_reaches_every_prompt(model, edits):
    def at_the_last_token(_module, _inputs, output):
        output[:, -1] += VECTOR

    with model.blocks[2].mlp.register_forward_hook(at_the_last_token):
        engine, prompts, found = steered(model, [], edits)
        assert largest_error(model, [], edits, prompts, found) < 1e-4
    assert any("PyTorch hook" in note for note in engine.notes)


def test_without_the_survey_that_hook_would_be_missed(model_folder, monkeypatch):
    monkeypatch.setattr(planner, "obstacle_in_hooks", lambda *_: None)
    # A pass over the prompts' shared opening would give the hook away.
    monkeypatch.setattr(planner.BatchPlanner, "_shared_opening", lambda _: [])
    model = kl.load_model(model_folder, device="cpu")

    def at_the_last_token(_module, _inputs, output):
        output[:, -1] += VECTOR

    model.blocks[2].mlp.register_forward_hook(at_the_last_token)
    _, prompts, found = steered(model, [], [])
    assert largest_error(model, [], [], prompts, found) > 1e-2


def test_hooks_on_the_model_are_left_as_they_were(model, edits):
    point = model.hook_dict[LATE]
    with model.hooks(fwd_hooks=[(LATE, lambda x, hook: x * 0.5)]):
        before = dict(point._forward_hooks)
        engine, prompts, found = steered(model, [(LATE, lambda x, hook: x + 1)], edits)
        assert dict(point._forward_hooks) == before
        hooks = [(LATE, lambda x, hook: x + 1)]
        assert largest_error(model, hooks, edits, prompts, found) < 1e-4
    assert engine.notes == []
    assert not point._forward_hooks


def test_an_error_in_a_hook_reaches_the_user(model, edits):
    def fail(x, prompts):
        if prompts:
            raise ValueError("the user's own")
        return x

    with pytest.raises(ValueError, match="the user's own"):
        steered(model, for_one_question(fail), edits)


@pytest.mark.parametrize(("kind", "family"), tiny.KINDS)
def test_every_family_is_exact_under_hooks(kind, family, tmp_path):
    model = tiny.build(kind, family, tmp_path)
    probes = kl.fit_probes(kl.collect(model, tiny.questions(), progress=False), progress=False)
    edits = [kl.fit_kappa(probes, layers=[1, 2], alpha=3, beta=1)]
    hooks = [*FAST["add at the last token"](), *FAST["scale an MLP"]()]
    _, prompts, found = steered(model, hooks, edits)
    assert largest_error(model, hooks, edits, prompts, found) < 1e-3


@pytest.mark.parametrize("settings", [{}, {"at": "options"}, {"approximate": True}], ids=str)
def test_ablation_under_a_hook_equals_whole_passes(model, probes, ran, settings):
    hooks, only_reads = FAST["add at the last token"](), [(LATE, lambda x, hook: None)]
    frames, counts = [], []
    for fwd_hooks in (hooks, hooks + only_reads):
        with warnings.catch_warnings(action="ignore", category=kl.KappaLensWarning):
            asked = {"split": None, "fwd_hooks": fwd_hooks, "progress": False, **settings}
            frames.append(kl.ablate(model, probes, tiny.questions(6), **asked))
        counts.append(sum(shape.numel() for shape in ran) - sum(counts))
    for column in ("model", "knowledge"):
        assert frames[0][column].tolist() == pytest.approx(frames[1][column].tolist(), abs=1e-4)
    assert counts[0] < 0.6 * counts[1]


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
def test_evaluate_stays_fast_and_finds_exactly_nothing_before_the_hook(model, probes, edits, ran):
    fitted = {"probe": tiny.best_at(probes, 1)} | {str(n): edit for n, edit in enumerate(edits * 5)}
    hooks, frames, counts = FAST["scale an MLP"](), [], []
    for fwd_hooks in (hooks, [*hooks, (LATE, lambda x, hook: None)]):
        asked = {"split": None, "fwd_hooks": fwd_hooks, "progress": False}
        frames.append(kl.evaluate(model, fitted, tiny.questions(6), **asked).set_index("name"))
        counts.append(sum(shape.numel() for shape in ran) - sum(counts))
    fast, plain = (frame["margin_difference"] for frame in frames)
    assert counts[0] < 0.3 * counts[1]
    assert fast.tolist() == pytest.approx(plain.tolist(), abs=1e-4)
    assert fast["probe"] == plain["probe"] == 0 != fast["base"]
