import pytest
import tiny
import torch

import kappa_lens as kl

QUESTIONS = tiny.questions()


def silence(layer, head):
    def hook(z, hook):
        z[:, :, head] = 0

    return [(f"blocks.{layer}.attn.hook_z", hook)]


def test_evaluate_without_hooks_repeats_the_study(model, study):
    found = kl.evaluate(model, study, progress=False).set_index("name")
    expected = study.methods.set_index("name").loc[found.index]
    for column in ("accuracy", "gain", "gain_low", "agr"):
        assert found[column].tolist() == pytest.approx(expected[column].tolist())
    assert set(found["difference"]) == {0}


def test_evaluate_gives_paired_differences_with_nothing_refitted(model, probes, kappa, activations):
    hooks = silence(0, slice(3))
    fitted = {"probe": probes, "edit": kappa}
    found = kl.evaluate(model, fitted, QUESTIONS, fwd_hooks=hooks, split=None, progress=False)
    hooked = kl.collect(model, QUESTIONS, fwd_hooks=hooks, progress=False)

    def accuracies(rows, active):
        gap = kl.measure_gap(probes, rows, split=None).iloc[probes.best_layer]
        with model.hooks(fwd_hooks=active):
            right = [tiny.option_logits(model, p, kappa).argmax() == p.answer for p in rows.prompts]
        return torch.tensor(
            [gap["model_accuracy"], gap["knowledge_accuracy"], sum(right) / len(right)]
        )

    after, before = accuracies(hooked, hooks), accuracies(activations, [])
    assert (after != before).any()
    assert found["accuracy"].tolist() == pytest.approx(after.tolist())
    assert found["difference"].tolist() == pytest.approx((after - before).tolist(), abs=1e-6)
    assert (found["difference_low"] < found["difference_high"]).all()


def test_evaluate_gives_margins_and_option_mass_of_the_chosen_edits(model, study):
    hooks, edit = silence(1, 2), study.edits["kappa-3"]
    found = kl.evaluate(model, study, edits=["kappa-3"], fwd_hooks=hooks, progress=False)
    found = found.set_index("name")
    assert list(found.index) == [
        "base",
        "knowledge_probe",
        "kappa-3",
        "option_probe",
        "general_probe",
    ]

    def margin_and_mass(prompt, active):
        active = [*active, *edit.hooks(n_options=len(prompt.order))]
        logits, ids = tiny.last_logits(model, prompt.tokens, active), list(prompt.option_ids)
        return [logits[ids[prompt.answer]] - logits[ids].mean(), logits.softmax(-1)[ids].sum()]

    prompts = study.activations.split("test").prompts
    (margin, mass), (before, _) = (
        torch.tensor([margin_and_mass(prompt, active) for prompt in prompts]).mean(0).tolist()
        for active in (hooks, [])
    )
    row = found.loc["kappa-3", ["margin", "option_mass", "margin_difference"]].tolist()
    assert row == pytest.approx([margin, mass, margin - before], abs=1e-5)
    assert found["option_mass"].isna().tolist() == [False, True, False, True, True]
    for wrong in (["kappa-2"], {"kappa-1": edit}, edit):
        with pytest.raises(kl.KappaLensError, match=r"no edit named.*'kappa-3'"):
            kl.evaluate(model, study, edits=wrong)


@pytest.mark.parametrize("option", ["right", "chosen"])
def test_attribution_of_either_option_on_wrong_answers(model, probes, activations, option):
    settings = {"option": option, "wrong_only": True, "split": None, "progress": False}
    shares = kl.attribute_gap(model, probes, QUESTIONS, layer=2, **settings)
    choices, logits = activations.option_logits.argmax(-1), probes.prediction[2].logits
    slots = activations.answers if option == "right" else choices
    rows = zip(logits(activations.layer(2)), slots, activations.n_options, strict=True)
    margins = torch.stack([z[slot] - z[:count].mean() for z, slot, count in rows])
    wrong = margins[choices != activations.answers]
    assert abs(wrong.mean() - margins.mean()) > 1e-3
    total = shares.query("component != 'head'")["prediction"].sum()
    assert total == pytest.approx(wrong.mean().item(), abs=1e-4)


def test_a_heads_share_is_what_silencing_it_takes_from_its_layers_attention(model, probes):
    def shares(hooks):
        frame = kl.attribute_gap(model, probes, QUESTIONS, layer=2, fwd_hooks=hooks, progress=False)
        layer = frame[frame["layer"] == 2]
        return layer.query("component == 'attention'")["gap"].item(), layer.query(
            "component == 'head'"
        )["gap"].tolist()

    (whole, heads), (rest, silenced) = shares([]), shares(silence(2, 1))
    assert abs(whole - rest) > 1e-4
    assert heads[1] - silenced[1] == pytest.approx(whole - rest, abs=1e-5)
    assert heads[0] == pytest.approx(silenced[0], abs=1e-5)


def test_what_a_hook_adds_is_attributed_to_it(model, probes, activations):
    def push(residual, hook):
        residual[:, -1] += probes.knowledge.weight[1].T[[p.answer for p in hook.ctx["prompts"]]]

    hooks = [("blocks.1.hook_resid_post", push)]
    plain, pushed = (
        kl.attribute_gap(model, probes, QUESTIONS, layer=1, fwd_hooks=given, progress=False).query(
            "component != 'head'"
        )
        for given in ([], hooks)
    )
    added = pushed.query("component == 'edit'")["knowledge"].sum()
    assert added > 0
    assert pushed["knowledge"].sum() - plain["knowledge"].sum() == pytest.approx(added, abs=1e-5)


def test_a_trace_ends_in_the_models_own_answer_before_and_after(model, probes, kappa, activations):
    prompt = activations.prompts[1]
    trace = kl.trace_question(model, probes, prompt.question, edit=kappa, rotation=1)
    assert len(trace) == 2 * 3 * tiny.DEPTH * 3
    assert set(trace.query("is_answer")["text"]) == {
        prompt.question.options[prompt.question.answer]
    }
    for stage, edit in (("before", None), ("after", kappa)):
        last = trace.query(f"stage == '{stage}' and reader == 'lens' and layer == 3")["probability"]
        expected = tiny.option_logits(model, prompt, edit).softmax(-1).tolist()
        assert last.tolist() == pytest.approx(expected, abs=1e-4)


def test_every_result_can_be_drawn(model, study):
    question = study.activations.prompts[0].question
    heads = kl.collect(model, QUESTIONS, hook_point="z", progress=False)
    drawn = [
        kl.figures.accuracy(study.layers),
        kl.figures.gap(study.layers),
        kl.figures.geometry(study.layers),
        kl.figures.coordinates(study.coordinates),
        kl.figures.strength_sweep(study.sweep),
        kl.figures.layer_sweep(study.sweep),
        kl.figures.methods(study.methods),
        kl.figures.overlay({"one": study.layers, "two": study.layers}),
        kl.figures.accuracy(kl.measure_gap(kl.fit_probes(heads, progress=False), heads)),
        kl.figures.attribution(kl.attribute_gap(model, study.probes, QUESTIONS, progress=False)),
        kl.figures.ablation(kl.ablate(model, study, layers=[1], progress=False)),
        kl.figures.patching(kl.patch_rotations(model, study, layers=[2], progress=False)),
        kl.figures.interchange(kl.interchange(model, study, layers=[2], progress=False)),
        kl.figures.trace(
            kl.trace_question(model, study.probes, question, edit=study.edits["kappa-1"])
        ),
    ]
    assert all(figure.data for figure in drawn)


def test_traces_and_free_answers_run_under_fwd_hooks_as_under_the_models_own(model, probes, kappa):
    def both(**settings):
        trace = kl.trace_question(model, probes, QUESTIONS[0], edit=kappa, **settings)
        texts = kl.generate(
            model, kappa, QUESTIONS[:2], max_new_tokens=3, progress=False, **settings
        )
        return trace["probability"].tolist(), texts["edited_perplexity"].tolist()

    given, plain = both(fwd_hooks=silence(0, 1)), both()
    with model.hooks(fwd_hooks=silence(0, 1)):
        attached = both()
    for found, expected, unhooked in zip(given, attached, plain, strict=True):
        assert found == pytest.approx(expected, rel=1e-4)
        assert found != pytest.approx(unhooked, rel=1e-4)
