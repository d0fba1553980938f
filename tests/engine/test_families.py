"""Every fast path equals one plain pass a prompt, in every family and both generations."""

from dataclasses import replace

import pytest
import tiny
import torch
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.engine import engine as engine_module
from kappa_lens.engine.batches.packed import PackedBatch
from kappa_lens.engine.batches.unpacked import CachedBatch, ResumedBatch
from kappa_lens.engine.engine import Engine
from kappa_lens.engine.model import Model

pytestmark = pytest.mark.filterwarnings("ignore:.*sliding window")
CLOSE = {"atol": 2e-4, "rtol": 2e-4}


@pytest.fixture(scope="module", params=tiny.KINDS, ids="-".join)
def case(request, tmp_path_factory):
    model = tiny.build(*request.param, tmp_path_factory.mktemp("family"))
    return *request.param, model, kl.collect(model, tiny.questions(10), progress=False)


def test_collection_equals_one_plain_pass_a_prompt(case):
    kind, family, model, collected = case
    referee = tiny.hugging_face(family) if kind == "bridge" else None
    for row, prompt in enumerate(collected.prompts):
        tokens, count = torch.tensor([prompt.tokens]), len(prompt.option_ids)
        with torch.no_grad():
            if referee:
                output = referee(tokens, output_hidden_states=True)
                logits, states = output.logits, output.hidden_states[1:-1]  # the last is normed
            else:
                logits, cache = model.run_with_cache(tokens)
                states = [cache["resid_post", layer] for layer in range(tiny.DEPTH - 1)]
        ids = list(prompt.option_ids)
        assert_close(collected.residuals[row, :-1], torch.cat(states)[:, -1], **CLOSE)
        assert_close(collected.option_logits[row, :count], logits[0, -1, ids], **CLOSE)
        assert_close(collected.option_mass[row], logits[0, -1].softmax(-1)[ids].sum(), **CLOSE)


def test_no_family_gives_up_fused_attention(case):
    *_, collected = case
    assert not [note for note in collected.warnings if "Fused attention" in note]


@pytest.mark.exhaustive("llama", "gpt2", "qwen3_5")
def test_the_jacobian_equals_that_of_whole_passes(case):
    model, idle = case[2], [("blocks.0.hook_resid_post", lambda residual, hook: residual)]
    asked = [kl.Question("Which is a fruit?", ["bus", "pear", "cat", "nose", "scarf"])]
    replayed, whole = (
        kl.measure_jacobian(model, asked, fwd_hooks=hooks, progress=False) for hooks in ([], idle)
    )
    assert_close(replayed, whole, **CLOSE)


def test_logit_lens_at_the_last_layer_is_the_model(case):
    *_, collected = case
    assert_close(collected.lens_logits[:, -1], collected.option_logits, **CLOSE)


def test_option_directions_span_the_gradient_of_the_logit_differences(case):
    *_, model, collected = case
    row = int(collected.n_options.argmax())
    lens, residual = Model(model).lens, collected.residuals[row, -1].clone().requires_grad_()
    first, second = collected.option_ids[row, :2]
    (lens.norm(residual[None, None]) @ (lens.weight[first] - lens.weight[second])).sum().backward()
    # The norm's scale adds a part along the residual itself, centred or not.
    direction = collected.option_directions[:, 0] - collected.option_directions[:, 1]
    span = torch.stack([direction, residual.detach(), torch.ones(tiny.WIDTH)], dim=1)
    explained = span @ torch.linalg.lstsq(span, residual.grad[:, None]).solution
    assert_close(explained[:, 0], residual.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.exhaustive("llama", "gpt2", "gemma2", "mistral", "qwen3_5")
def test_replay_equals_hooks_on_the_model(case, monkeypatch):
    kind, family, model, collected = case
    probes = kl.fit_probes(collected, progress=False)
    one = kl.fit_kappa(probes, layers=1, alpha=2)
    edits = [
        one,
        replace(one, beta=1.0),
        kl.fit_kappa(probes, layers=[1, 2, 3]),
        kl.SteeringVector(2, torch.linspace(-1, 1, tiny.WIDTH), 2.0, span=5),
    ]
    engine, batches, replay = Engine(model, progress=False), [], engine_module.replay_edits
    monkeypatch.setattr(
        engine_module, "replay_edits", lambda b, **k: batches.append(b) or replay(b, **k)
    )
    outcomes = engine.steer(collected.prompts, edits, "")
    in_rows = family in ("mistral", *tiny.HYBRIDS)  # the first is past its window
    expected = CachedBatch if kind == "hooked" else ResumedBatch if in_rows else PackedBatch
    assert set(map(type, batches)) == {expected}, engine.notes
    if expected is not PackedBatch:
        assert all(batch._shares for batch in batches), engine.notes
        assert any(len(set(batch.lengths.tolist())) > 1 for batch in batches)
    if family not in ("gemma2", "gpt_neox") and not tiny.HAS_HOOKED_TRANSFORMER:
        assert all(batch._fused for batch in batches)
    for edit, outcome in zip(edits, outcomes, strict=True):
        assert not torch.allclose(outcome.option_logits, collected.option_logits)
        for prompt, logits in zip(collected.prompts, outcome.option_logits, strict=True):
            hooked = tiny.option_logits(model, prompt, edit)
            assert_close(logits[: len(hooked)], hooked, atol=2e-3, rtol=2e-3)


def test_attribution_sums_to_the_whole(case):
    _, family, model, collected = case
    probes, test = kl.fit_probes(collected, progress=False), collected.split("test")
    parts = kl.attribute_gap(model, probes, tiny.questions(10), layer=2, progress=False)
    assert ("edit" in set(parts["component"])) == (family == "gemma4_text")
    for name in ("knowledge", "prediction"):
        logits = getattr(probes, name)[2].logits(test.layer(2))
        whole = [
            z[a] - z[:k].mean()
            for z, a, k in zip(logits, test.answers, test.n_options, strict=True)
        ]
        total = parts.loc[parts["component"] != "head", name].sum()
        assert total == pytest.approx(torch.stack(whole).mean().item(), abs=1e-3)
    sums = parts.groupby(["component", "layer"])["gap"].sum()
    with_heads = [1] if family in tiny.HYBRIDS else [0, 1, 2]
    assert sums["head"].to_dict() == pytest.approx(
        sums["attention"][with_heads].to_dict(), abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
@pytest.mark.exhaustive("llama")
def test_bfloat16_follows_float32(case, tmp_path):
    kind, family, _, collected = case
    model = tiny.build(kind, family, tmp_path, torch.bfloat16)
    study = kl.run_study(model, tiny.questions(10), alphas=[2], betas=[0], progress=False)
    error = (study.activations.residuals - collected.residuals).norm() / collected.residuals.norm()
    assert 0 < error < (0.2 if family == "qwen3_next" else 0.15)  # rounding swaps its experts
    assert study.results["dtype"] == "bfloat16"
    assert not [note for note in study.warnings if "no gradients" in note or "untrained" in note]
    assert not any("exact path" in warning for warning in study.warnings)
    prompt = collected.prompts[0]
    assert tiny.option_logits(model, prompt, study.edits["kappa-3"]).dtype == torch.bfloat16
