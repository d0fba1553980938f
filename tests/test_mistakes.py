"""What new users get wrong, and must be told."""

from dataclasses import replace

import pytest
import tiny
import torch
from torch.testing import assert_close

import kappa_lens as kl

QUESTIONS = tiny.questions(16)
BARE = tiny.NO_EXTRAS | {"alphas": [3], "betas": [0], "baselines": []}
hooked_only = pytest.mark.skipif(not tiny.HAS_HOOKED_TRANSFORMER, reason="needs TransformerLens 3")


class Edit(kl.Edit):
    def __init__(self, shift, layer=1):
        self.layers, self.function = [layer], shift

    def shift(self, layer, residual, n_options, state):
        return self.function(residual)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Edit(lambda residual: residual.add_(1)), "what to add"),
        (Edit(lambda residual: None), "what to add"),
        (Edit(lambda residual: residual * torch.nan), "NaN"),
        (Edit(torch.ones_like, layer=-1), "-1"),
        (Edit(torch.ones_like, layer=9), "9"),
    ],
)
def test_a_faulty_edit_is_refused_on_every_route(model, edit, message):
    with pytest.raises(kl.KappaLensError, match=message):
        kl.evaluate(model, edit, QUESTIONS[:2], split=None, progress=False)
    with pytest.raises(kl.KappaLensError, match=message), edit.applied(model):
        tiny.last_logits(model, [5, 6])


def test_the_wrong_kind_of_argument_is_named(model, study, tmp_path):
    probes, rows, kappa = study.probes, study.activations, study.edits["kappa-1"]
    for call, message in (
        (lambda: kl.attribute_gap(model, kappa, QUESTIONS), "kl.Probes, not Kappa"),
        (lambda: kl.generate(model, study, QUESTIONS), "kl.Edit, not Study"),
        (lambda: kl.trace_question(model, probes, "Why?"), "kl.Question, not str"),
        (lambda: kl.measure_gap(rows, probes), "kl.Probes, not Activations"),
        (lambda: kl.fit_kappa(rows), "kl.Probes, not Activations"),
        (lambda: kl.fit_probes(study), "kl.Activations, not Study"),
        (lambda: kl.collect(model, QUESTIONS, fwd_hooks=kappa), r"edit.hooks\(\)"),
        (lambda: kl.collect(model, QUESTIONS, hook_point="blocks.1.hook_mlp_out"), "without one"),
        (lambda: kl.measure_geometry(probes, rows, against=kappa), "finite numbers"),
        (lambda: kl.measure_geometry(probes, rows, against={"unembedding": [1.0]}), "is taken"),
        (lambda: kl.Activations.from_tensors(torch.ones(2, 1, 5, 3), [0, 1], [0, 1]), "no heads"),
        (
            lambda: kl.Activations.from_tensors(torch.ones(2, 1, 3), [0, 1], torch.ones(2, 999)),
            "999",
        ),
        (lambda: kl.Study.load(tmp_path), "json.load reads results.json"),
        (lambda: rows.select([True, False]), "a mask of that length"),
        (lambda: rows.select([len(rows)]), "numbers below"),
    ):
        with pytest.raises(kl.KappaLensError, match=message):
            call()


def test_probes_are_not_measured_on_unsuitable_activations_in_silence(model, probes, activations):
    processed = replace(activations, origin={**activations.origin, "centered_weights": True})
    with pytest.raises(kl.KappaLensError, match="other weight processing"):
        kl.measure_gap(probes, processed)
    with pytest.warns(kl.KappaLensWarning, match="position -1, but .* from -5"):
        kl.measure_geometry(
            probes, kl.collect(model, tiny.questions(), position=-5, progress=False)
        )
    with pytest.warns(kl.KappaLensWarning, match=r"tuned on [1-6] of the 7 test questions"):
        kl.measure_doubt(probes, kl.collect(model, tiny.questions(), seed=1, progress=False))


def test_what_may_not_be_meant_is_warned_of(model, probes, activations):
    with pytest.warns(kl.KappaLensWarning, match="a direction a layer"):
        kl.measure_geometry(probes, activations, against=torch.eye(tiny.DEPTH, tiny.WIDTH))
    with pytest.warns(kl.KappaLensWarning, match="edit is empty"):
        kl.generate(
            model, kl.fit_kappa(probes, layers=[]), "Why?", max_new_tokens=1, progress=False
        )


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
def test_a_hook_may_carry_state_across_the_layer_of_an_edit(model):
    held = []

    def write(residual, hook):
        residual[:, -1] += 3 * held.pop()

    hooks = [
        ("blocks.0.hook_mlp_out", lambda out, hook: held.append(out[:, -1].clone())),
        ("blocks.3.hook_resid_mid", write),
    ]
    study = kl.run_study(model, QUESTIONS, fwd_hooks=hooks, first_layers=[2], **BARE)
    assert not any("exact path" in warning for warning in study.warnings)
    found = kl.evaluate(model, study, split="validation", fwd_hooks=hooks, progress=False)
    swept = study.sweep.set_index("method")["kld"]
    assert swept["kappa-1"] == pytest.approx(found.set_index("name")["kld"]["kappa-1"], abs=1e-5)


def test_hooks_forget_what_they_read_in_the_pass_before(model, probes):
    kappa = kl.fit_kappa(probes, layers=3)
    read, edit = replace(kappa, readers=[replace(kappa.readers[0], layer=0)]).hooks()
    tiny.last_logits(model, [5, 6], [read, edit])
    with pytest.raises(kl.KappaLensError, match="Layer 0 was not read"):
        tiny.last_logits(model, [5, 6], [edit])


def test_prompts_can_key_a_dict(activations):
    assert len(dict.fromkeys(activations.prompts)) == len(activations)


@hooked_only
def test_a_hooked_transformers_head_results_must_be_switched_on_and_then_count():
    model = tiny.hooked("gpt2")
    probes = kl.fit_probes(kl.collect(model, QUESTIONS, progress=False), progress=False)

    def shares(point):
        hooks = [(f"blocks.1.attn.{point}", lambda x, hook: x.index_fill(2, torch.tensor([1]), 0))]
        frame = kl.attribute_gap(model, probes, QUESTIONS, layer=1, fwd_hooks=hooks, progress=False)
        return torch.tensor(frame["gap"].tolist())

    with pytest.raises(kl.KappaLensError, match=r"set_use_attn_result\(True\)"):
        shares("hook_result")
    expected = shares("hook_z")
    model.set_use_attn_result(True)
    assert_close(shares("hook_result"), expected, atol=1e-4, rtol=0)


def test_rows_are_selected_alike_by_a_mask_and_by_numbers(activations):
    mask = activations.answers == 0
    expected = [prompt for prompt in activations.prompts if prompt.answer == 0]
    for rows in (mask, mask.tolist(), activations.to_frame()["answer"] == 0, mask.nonzero()[:, 0]):
        chosen = activations.select(rows)
        assert chosen.prompts == expected
        assert chosen.residuals.equal(activations.residuals[mask])


def test_a_warning_points_at_the_users_own_line_so_that_a_second_cell_shows_it_too(model, probes):
    rows = kl.collect(model, tiny.questions(), seed=1, progress=False)
    marked = [replace(question, split="test") for question in tiny.questions()]
    for call in (
        lambda: kl.run_study(model, QUESTIONS, **BARE),
        lambda: kl.measure_gap(probes, rows),
        lambda: kl.evaluate(model, probes, marked, progress=False),
    ):
        with pytest.warns(kl.KappaLensWarning) as caught:
            call()
        assert {w.filename for w in caught if w.category is kl.KappaLensWarning} == {__file__}
