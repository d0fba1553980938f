"""The option probe, the Jacobian, and how a study fits and judges the portable edit."""

from dataclasses import replace

import pytest
import tiny
import torch
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.data import general
from kappa_lens.probing.kinds import OptionProbe
from kappa_lens.study.controls.probes import at_layer, on_shuffled_labels
from kappa_lens.utils.disk.activation_store import ActivationStore

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]
QUIET = {"progress": False}
BRIEF = QUIET | {"baselines": [], "alphas": [1], "betas": [0]}


@pytest.mark.parametrize("fast", [True, False])
def test_options_are_read_at_their_last_tokens_before_a_stop(model, fast):
    questions = [*tiny.questions(5), kl.Question("Say (A) é?", ["It is. ", "ü\nü", "..."], 0)]
    rows = kl.collect(model, questions, options=True, fast=fast, **QUIET)
    for row, prompt in enumerate(rows.prompts):
        tokens = torch.tensor([prompt.tokens])
        cache = model.run_with_cache(tokens, attention_mask=torch.ones_like(tokens))[1]
        for slot, end in enumerate(prompt.option_ends):
            option = prompt.question.options[prompt.order[slot]]
            text = model.tokenizer.decode(prompt.tokens[: end + 1])
            assert text.endswith(f"({'ABCD'[slot]}) {option.rstrip('. ') or option}")
            expected = cache["blocks.2.hook_resid_post"][0, end]
            assert_close(rows.option_layer(2)[row, slot], expected, atol=1e-4, rtol=1e-4)
        assert not rows.option_layer(2)[row, len(prompt.order) :].any()


def test_options_cost_no_pass_and_are_cached(model, runs, cache_folder):
    kl.collect(model, tiny.questions(6), cache=False, **QUIET)
    usual = len(runs)
    first, again = (kl.collect(model, tiny.questions(6), options=True, **QUIET) for _ in range(2))
    assert len(runs) == 2 * usual
    assert again.option_layer(1).equal(first.option_layer(1))


def test_with_two_options_the_probe_is_logistic_regression_on_their_difference(model):
    questions = [
        kl.Question(q.text, [q.options[q.answer], q.options[q.answer - 1]], 0)
        for q in tiny.questions(60)
    ]
    rows = kl.collect(model, questions, options=True, **QUIET)
    probes, train = kl.fit_probes(rows, **QUIET), rows.split("train")
    for layer, penalty in probes.validation["option_penalty"].items():
        differences = train.option_layer(layer).diff(dim=1)[:, 0].double()
        spread = differences.square().mean(0).sqrt() / 2
        referee = LogisticRegression(fit_intercept=False, tol=1e-10, max_iter=5000)
        referee.fit(differences / spread, train.answers, [1 / len(train) / penalty] * len(train))
        expected = referee.predict_proba(differences / spread)
        found = probes.read_options(train, layer).softmax(-1)
        assert_close(found, torch.tensor(expected).float(), atol=5e-3, rtol=0)


def test_on_shuffled_labels_it_is_near_chance_even_where_one_direction_tells_the_answer(model):
    questions = [kl.Question(f"Q{index}?", ["this", "that"], index % 2) for index in range(60)]
    rows = at_layer(kl.collect(model, questions, options=True, **QUIET), 0)
    features = torch.randn(len(rows), 1, 2, 8, generator=torch.Generator().manual_seed(0))
    features[torch.arange(len(rows)), 0, rows.answers] += 1
    planted = replace(rows, _option_stack=ActivationStore.of(features))
    for seed in range(6):
        right = on_shuffled_labels(planted, OptionProbe, seed)
        assert abs(right.mean() - 0.5) < 0.2


def test_it_reads_more_options_and_other_symbols_than_it_was_fitted_on(model, study):
    wide = [kl.Question("Which?", list("uvwxyz"), 2)]
    shown = kl.PromptFormat(symbols="123456")
    rows = kl.collect(model, wide, options=True, prompt_format=shown, **QUIET)
    scores = rows.option_layer(1) @ study.probes.option[1]
    assert_close(study.probes.read_options(rows, 1).softmax(-1), scores.softmax(-1))


def test_without_the_options_it_says_how_to_get_them(study, probes, activations):
    for fitted in (probes, study.probes):
        with pytest.raises(kl.KappaLensError, match="options=True"):
            fitted.read_options(activations)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("hooks", [[], [("blocks.3.hook_resid_post", lambda x, hook: x.flip(-1))]])
def test_the_jacobian_is_autograds_on_one_prompt_at_a_time(model, mode, hooks):
    questions = [kl.Question(f"Which {word}?", list("vwxyz")) for word in ("one", "of these")]
    settings = QUIET | {"prompt_format": kl.PromptFormat(symbols="ABCDE", orders=1)}
    with mode():
        jacobian = kl.measure_jacobian(model, questions, fwd_hooks=hooks, **settings)
    vocabulary, gradients = model.tokenizer.get_vocab(), []
    spellings = [vocabulary[token] for token in ("B", "ĠB") if token in vocabulary]
    for prompt in kl.collect(model, questions, **settings).prompts:
        tokens = torch.tensor([prompt.tokens])
        offset = torch.zeros(tokens.shape[1], tiny.WIDTH, requires_grad=True)
        tap = ("blocks.1.hook_resid_post", lambda x, hook, offset=offset: x + offset)
        logits = model.run_with_hooks(
            tokens, attention_mask=torch.ones_like(tokens), fwd_hooks=[tap, *hooks]
        )
        gradients.append(torch.autograd.grad(logits[0, -1, spellings].mean(), offset)[0][-1])
    assert_close(jacobian[1, :, 1], torch.stack(gradients).mean(0), atol=1e-4, rtol=1e-3)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_without_gradients_the_unembedding_stands_in_and_says_so(model):
    cut = [("blocks.2.hook_resid_post", lambda x, hook: x.detach())]
    with pytest.warns(kl.KappaLensWarning, match="unembedding stands in"):
        jacobian = kl.measure_jacobian(model, tiny.questions(3), fwd_hooks=cut, **QUIET)
    assert jacobian[0].equal(jacobian[-1])
    assert jacobian.any()


def test_the_stages_give_the_studys_lines(model, study):
    rows, layers = study.activations, study.layers
    train = [p.question for p in rows.split("train").prompts if p.rotation == 0]
    geometry = kl.measure_geometry(
        study.probes, rows, jacobian=kl.measure_jacobian(model, train, **QUIET)
    )
    for column in ("prediction_jacobian_angle", "jacobian_unembedding_angle"):
        assert geometry[column].tolist() == pytest.approx(layers[column].tolist(), abs=0.01)
    assert kl.measure_gap(study.probes, rows)["option_accuracy"].equals(layers["option_accuracy"])
    drawn = [*kl.figures.accuracy(layers).data, *kl.figures.geometry(layers).data]
    lines = {"Option probe", "Prediction vs Jacobian", "Jacobian vs unembedding"}
    assert lines <= {trace.name for trace in drawn}


def test_the_papers_rows_are_the_same_without_it(model, study, tmp_path):
    without = kl.run_study(model, tiny.questions(40), portable=False, **QUIET)
    assert study.methods["name"].tolist()[-3:] == [
        "option_probe",
        "general_probe",
        "kappa-portable",
    ]
    assert study.methods["accuracy"].tolist()[:-3] == without.methods["accuracy"].tolist()
    study.write_report(tmp_path)
    saved = kl.load_edit(tmp_path / "kappa-portable.safetensors")
    assert saved.reader.equal(study.edits["kappa-portable"].reader)
    without.write_report(tmp_path)
    assert not (tmp_path / "kappa-portable.safetensors").exists()
    assert kl.load_edit(*tmp_path.glob("earlier/*/kappa-portable.*")).reader.equal(saved.reader)


def test_the_harm_verdict_is_about_the_edit_to_use(model, study):
    def harm(study):
        answer = study.results["verdict"]["answers"][4]
        assert answer["key"] == "harm"
        return answer["answer"]

    assert [row["kl"] for row in study.results["texts"] if row["name"] != "kappa"] == [0, 0, 0]
    assert study.edits[study.results["verdict"]["answers"][4]["edit"]] is study.edit
    assert (harm(study) == "not checked") == (not study.edit.layers)
    settings = BRIEF | {"alphas": [30], "label_free": True}
    assert harm(kl.run_study(model, tiny.questions(), controls=False, **settings)) == "not checked"


def test_other_formats_are_scored_as_evaluate_scores_them(model):
    questions = [replace(q, pinned=True) for q in tiny.questions(40)]
    study = kl.run_study(model, questions, **BRIEF)
    shown = kl.PromptFormat(answer_prefix="The correct option is (")
    expected = kl.evaluate(model, study, prompt_format=shown, **QUIET).set_index("name")
    rows = [row for row in study.results["formats"] if row["format"] == "other prefix"]
    assert {row["name"]: row["accuracy"] for row in rows} == {
        name: expected["accuracy"][name] for name in ("base", "kappa", "kappa-portable")
    }


@pytest.mark.parametrize("shown", [kl.PromptFormat(), kl.PromptFormat(orders=2)])
def test_a_users_hooks_meet_only_the_studys_own_prompts(model, shown):
    questions, met = tiny.questions(12), set()

    def note(residual, hook):
        met.update((tuple(p.tokens), p.answer) for p in hook.ctx["prompts"])

    settings = {"alphas": [3], "betas": [0], "baselines": [], "controls": False} | QUIET
    hooks = [("blocks.0.hook_resid_post", note)]
    study = kl.run_study(model, questions, prompt_format=shown, fwd_hooks=hooks, **settings)
    assert met == {(tuple(p.tokens), p.answer) for p in study.activations.prompts}


def test_a_format_that_it_cannot_follow_is_named(model):
    bare = kl.PromptFormat(chat=False, answer_prefix="")
    study = kl.run_study(model, tiny.questions(), prompt_format=bare, controls=False, **BRIEF)
    assert any("stands back" in warning for warning in study.warnings)
    assert study.predictions["kappa-portable"].equals(study.predictions["base"])


def test_an_answer_in_the_options_wording_shows_in_its_control(model, general_set_for_harm_alone):
    study = kl.run_study(model, tiny.marked_questions(60), **BRIEF)
    accuracy = study.methods.set_index("name")["accuracy"]
    assert accuracy["option_probe"] > 0.95
    assert accuracy["kappa-portable"] > accuracy["base"] + 0.25
    assert study.controls["choices_only_option_accuracy"] > 0.95


def test_a_model_that_is_right_keeps_its_answers(model):
    unkeyed = [replace(q, answer=None, pinned=True) for q in tiny.questions(60)]
    choices = kl.collect(model, unkeyed, **QUIET).option_logits.argmax(-1).tolist()
    questions = [replace(q, answer=choice) for q, choice in zip(unkeyed, choices, strict=True)]
    study = kl.run_study(model, questions, controls=False, **BRIEF)
    accuracy = study.methods.set_index("name")["accuracy"]
    assert accuracy["option_probe"] < 0.9
    assert accuracy["kappa-portable"] == 1


def test_one_edit_is_fitted_on_several_sets_and_spares_their_test_questions(model):
    narrow = tiny.questions(20)
    wide = [kl.Question(f"Which is {n}?", list("12345"), n % 5) for n in range(20)]
    edit = kl.fit_portable(model, narrow, wide, layers=[2], alphas=[1], **QUIET)
    alone = kl.fit_portable(model, **QUIET).origin["fitted_on"]
    own = [set(edit.origin["fitted_on"][split]) - set(alone[split]) for split in alone]
    assert list(map(len, own)) == [20, 8]
    for questions in (narrow, wide):
        assert kl.evaluate(model, edit, questions, **QUIET)["questions"][0] == 6


def test_the_general_set_goes_through_a_model_once(model, runs, cache_folder):
    first, passes = kl.fit_portable(model, **QUIET), len(runs)
    assert passes
    assert kl.fit_portable(model, **QUIET).reader.equal(first.reader)
    assert len(runs) == passes


def test_the_general_probe_never_sees_the_studys_answers(model, study):
    others = [replace(q, answer=(q.answer + 1) % len(q.options)) for q in tiny.questions(40)]
    again = kl.run_study(model, others, controls=False, **BRIEF)
    assert again.general.reader.equal(study.general.reader)
    assert again.general.reader.equal(kl.fit_portable(model, **QUIET).reader)
    assert not again.edits["kappa-portable"].reader.equal(study.edits["kappa-portable"].reader)


def test_a_study_of_the_general_set_leaks_none_of_it(model):
    study = kl.run_study(model, general.general_questions(), controls=False, folds=2, **BRIEF)
    assert "general_probe" not in study.methods["name"].tolist()


@pytest.mark.parametrize(
    "settings", [{"layers": [9]}, {"layers": 2}, {"alphas": ["a"]}, {"alphas": [0]}]
)
def test_bad_settings_are_refused(model, settings):
    with pytest.raises(kl.KappaLensError, match="give a list"):
        kl.fit_portable(model, tiny.questions(), **settings)
