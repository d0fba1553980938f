import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from torch.testing import assert_close

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
QUICK = {"alphas": [1, 5], "betas": [0], "progress": False}
BARE = QUICK | tiny.NO_EXTRAS | {"baselines": []}


def assert_hooks_give_the_reported_results(model, study, user_hooks=()):
    prompts = study.activations.split("test").prompts
    accuracy = study.methods.set_index("name")["accuracy"]
    for name, edit in study.edits.items():
        with model.hooks(fwd_hooks=list(user_hooks)):
            logits = [tiny.option_logits(model, prompt, edit) for prompt in prompts]
        picks = [prompt.order[z.argmax()] for prompt, z in zip(prompts, logits, strict=True)]
        assert picks == study.predictions[name].tolist()
        assert accuracy[name] == pytest.approx((study.predictions["answer"] == picks).mean())
        for prompt, z, stored in zip(
            prompts, logits, study.predictions[f"{name}_probabilities"], strict=True
        ):
            np.testing.assert_allclose(np.array(stored)[prompt.order], z.softmax(-1), atol=2e-3)


def test_reported_results_are_what_attaching_the_hooks_gives(model, study):
    assert list(study.edits) == ["kappa", "kappa-1", "kappa-3", "kappa-6", "caa", "kappa-portable"]
    assert [len(study.edits[f"kappa-{n}"].layers) for n in (1, 3, 6)] == [1, 3, tiny.DEPTH]
    assert_hooks_give_the_reported_results(model, study)


@pytest.mark.slow
def test_a_study_under_a_users_hooks_describes_the_hooked_model(model):
    def ablate(z, hook):
        assert len(hook.ctx["prompts"]) == len(z)
        z[:, :, 0] = 0

    hooks = [(f"blocks.{layer}.attn.hook_z", ablate) for layer in (0, 3)]
    study = kl.run_study(model, tiny.questions(16), fwd_hooks=hooks, **QUICK)
    assert not any("exact path" in warning for warning in study.warnings)
    unchecked = [(name, lambda z, hook: z.index_fill(2, torch.tensor([0]), 0)) for name, _ in hooks]
    assert_hooks_give_the_reported_results(model, study, unchecked)


def test_the_study_is_its_public_stages(model, study):
    activations = kl.collect(model, tiny.questions(40), progress=False)
    probes = kl.fit_probes(activations, progress=False)
    stages = kl.measure_gap(probes, activations).merge(kl.measure_geometry(probes, activations))
    columns = ["layer", "kld", "mean_angle", "model_accuracy"]
    pd.testing.assert_frame_equal(study.layers[columns], stages[columns], atol=0.02, rtol=0.02)
    row = study.methods.set_index("name").loc["base"]
    assert (row["agr"], row["kld"]) == pytest.approx(
        tuple(study.layers.loc[study.probes.best_layer, ["agr", "kld"]])
    )


@pytest.mark.slow
def test_changing_the_test_answers_changes_no_selected_setting(model, study):
    questions = [p.question for p in study.activations.prompts if p.rotation == 0]
    changed = [
        replace(q, answer=(q.answer + 1) % len(q.options)) if q.split == "test" else q
        for q in questions
    ]
    other = kl.run_study(model, changed, progress=False)
    assert other.methods["settings"].tolist() == study.methods["settings"].tolist()
    pd.testing.assert_frame_equal(other.sweep, study.sweep)
    names = study.methods["name"].tolist()
    pd.testing.assert_frame_equal(other.predictions[names], study.predictions[names])
    assert other.methods["accuracy"].tolist() != study.methods["accuracy"].tolist()


def test_the_papers_recipe_uses_its_strengths_and_reads_at_every_layer(model):
    study = kl.run_study(model, tiny.questions(16), protocol="paper", **tiny.NO_EXTRAS)
    assert study.predictions["rotation"].max() == 7
    edits = [study.edits[f"kappa-{n}"] for n in (1, 3, 6)]
    assert [(edit.alpha, edit.beta) for edit in edits] == [(30, 0), (10, 0), (10, 0)]
    assert [reader.layer for reader in edits[1].readers] == edits[1].layers
    assert_hooks_give_the_reported_results(model, study)


@pytest.mark.slow
def test_folds_test_every_question_once_and_never_train_on_it(model):
    trained, questions = [], tiny.questions(24)

    def spy(training):
        trained.append(
            {p.question.id for rows in (training.train, training.validation) for p in rows.prompts}
        )
        seen = trained[-1]
        return [
            kl.Rescoring(
                lambda rows: (
                    rows.option_logits
                    * torch.tensor([[p.question.id not in seen] for p in rows.prompts])
                )
            )
        ]

    study = kl.run_study(model, questions, folds=3, methods={"spy": spy}, **QUICK)
    first_rotations = study.predictions.query("rotation == 0")
    assert first_rotations["id"].tolist() == [question.id for question in questions]
    assert [len(seen) for seen in trained] == [16] * 3
    assert study.predictions["spy"].equals(study.predictions["base"])
    assert study.results["questions"]["test"] == 24
    assert study.layers["model_accuracy"][0] == pytest.approx(study.methods["accuracy"][0])


class Push(kl.Edit):
    layers, span = (2,), 30

    def shift(self, layer, residual, n_options, state):
        return torch.linspace(-1, 1, tiny.WIDTH)


def test_a_users_methods_are_tuned_and_scored_like_ours(model, tmp_path):
    key = {question.id: question.answer for question in tiny.questions(16)}

    def by_key(sign):
        def score(rows):
            assert (rows.answers == -1).all()
            assert {prompt.answer for prompt in rows.prompts} == {None}
            return sign * torch.eye(4)[[p.order.index(key[p.question.id]) for p in rows.prompts]]

        return kl.Rescoring(score, {"sign": sign})

    push = Push()
    methods = {
        "oracle": lambda training: [by_key(-1), by_key(1)],
        "push": lambda training: [push],
    }
    study = kl.run_study(model, tiny.questions(16), methods=methods, **BARE)
    oracle = study.methods.set_index("name").loc["oracle"]
    assert (oracle["accuracy"], oracle["settings"], oracle["broken"]) == (1, {"sign": 1}, 0)
    assert study.results["lead"]["baseline"] == "oracle"
    assert_hooks_give_the_reported_results(model, study)
    assert study.edits["push"].origin["n_options"] == 3
    assert not vars(push)  # the user's own edit is left as it was
    broken = {"nan": lambda training: [kl.Rescoring(lambda rows: rows.option_logits * torch.nan)]}
    with pytest.raises(kl.KappaLensError, match="NaN"):
        kl.run_study(model, tiny.questions(16), methods=broken, **BARE)
    study.save(tmp_path / "study")
    assert kl.Study.load(tmp_path / "study").edits["push"].settings == study.edits["push"].settings


def test_no_edit_starts_before_the_layers_asked_for(model):
    study = kl.run_study(model, tiny.questions(16), first_layers=[2], **BARE)
    assert [study.edits[f"kappa-{n}"].layers for n in (1, 3, 6)] == [[2], [2, 3], [2, 3]]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"seed": np.int64(1)}, {"folds": 3}])
def test_later_scoring_finds_the_studys_own_test_questions(model, settings):
    study = kl.run_study(model, tiny.questions(24), **BARE | settings)
    given, default = (
        kl.evaluate(model, study, q, progress=False) for q in (tiny.questions(24), None)
    )
    pd.testing.assert_frame_equal(given, default)
    assert kl.evaluate(model, study, tiny.questions(40)[24:], progress=False)["questions"][0] == 16


def test_the_random_edits_are_as_long_as_kappas(model, monkeypatch):
    before, changes = [], defaultdict(list)

    def first_edit(trials, *_):  # on a random model, validation often chooses none
        return next((trial for trial in trials if trial.size > 0), trials[0])

    def compare(residual, hook):
        change = residual[:, -1] - (earlier := before.pop())
        for prompt, moved, start in zip(hook.ctx["prompts"], change, earlier, strict=True):
            if prompt.question.split == "test" and moved.any():
                changes[prompt].append(moved / start.norm())

    hooks = [
        ("blocks.2.hook_resid_post", lambda residual, hook: before.append(residual[:, -1].clone())),
        ("blocks.3.hook_resid_pre", compare),
    ]
    settings = {"alphas": [3], "betas": [0], "first_layers": [2], "baselines": []}
    settings |= {"portable": False, "progress": False}
    monkeypatch.setattr("kappa_lens.study.selection.choose", first_edit)
    study = kl.run_study(model, tiny.questions(16), fwd_hooks=hooks, **settings)
    assert study.kappa.layers
    assert len(changes) == len(study.predictions)
    for kappa, *_, first, second, third in changes.values():
        assert_close(torch.stack([first, second, third]).norm(dim=1), kappa.norm().expand(3))
        assert not torch.allclose(first, second)


def test_the_side_effect_on_text_is_zero_only_without_an_edit(study):
    text_kl = study.methods.set_index("name")["text_kl"]
    assert text_kl["base"] == 0
    assert text_kl["kappa-1"] > 0
    assert np.isnan(text_kl["cyclic"])


def test_the_sources_columns_and_categories_come_through(model):
    questions = [
        replace(q, extra={"year": 2000 + i, "base": "x"}) for i, q in enumerate(tiny.questions(16))
    ]
    study = kl.run_study(model, questions, **BARE)
    table = study.predictions
    assert (table["year"] == 2000 + table["id"].str[1:].astype(int)).all()
    assert set(table["source_base"]) == {"x"}
    expected = (table["base"] == table["answer"]).groupby(table["category"]).mean().to_dict()
    assert {c["category"]: c["accuracy"]["base"] for c in study.results["categories"]} == expected


def test_a_saved_study_opens_whole(study, tmp_path):
    study.save(tmp_path / "study.safetensors")
    loaded = kl.Study.load(tmp_path / "study.safetensors")
    assert json.dumps(loaded.results) == json.dumps(study.results)
    pd.testing.assert_frame_equal(loaded.predictions, study.predictions)
    pd.testing.assert_frame_equal(loaded.coordinates, study.coordinates)
    assert loaded.activations.prompts == study.activations.prompts
    gaps = (kl.measure_gap(each.probes, each.activations) for each in (loaded, study))
    pd.testing.assert_frame_equal(*gaps)
    assert torch.equal(loaded.edits["caa"].vector, study.edits["caa"].vector)
    assert tiny.content(loaded.edits["kappa-3"]) == tiny.content(study.edits["kappa-3"])


def test_results_show_themselves_with_users_text_as_text(model):
    questions = [replace(q, id=f"<b>{q.id}") for q in tiny.questions(16)]
    study = kl.run_study(model, questions, **BARE)
    for result in (study, study.activations, study.probes, study.edits["kappa-3"]):
        assert len(result.to_frame()) >= 3
        assert "<table" in result._repr_html_()
        assert "<b>q" not in result._repr_html_()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"questions": tiny.questions(5)}, "Too few questions"),
        (
            {"questions": [replace(q, answer=None) for q in tiny.questions(9)]},
            "9 questions have no answer",
        ),
        ({"folds": 1}, "Cannot make 1 folds"),
        ({"recipe": "theirs"}, "Unknown recipe"),
        ({"baselines": ["kaa"]}, "Unknown baselines"),
        ({"methods": {"kappa": print}}, "is taken"),
        ({"methods": {"option_probe": print}}, "is taken"),
        ({"methods": {"cloze": print}}, "is taken"),
        ({"first_layers": [4]}, "layers from 0 to 3"),
        ({"first_layers": ["a"]}, "list of finite numbers"),
        ({"alphas": 3}, "list of finite numbers"),
    ],
)
def test_bad_input_stops_before_the_model_runs(model, settings, message):
    trap = [("blocks.0.hook_resid_post", lambda x, hook: pytest.fail("the model ran"))]
    with pytest.raises(kl.KappaLensError, match=message):
        kl.run_study(model, **{"questions": tiny.questions(16), "fwd_hooks": trap} | settings)


def test_awkward_columns_of_the_source_survive_saving(model, tmp_path):
    extra = {"text": "a", "source_text": "b", "parts": np.array([{"x": 1, "y": 2}])}
    questions = [replace(q, extra=extra) for q in tiny.questions(16)]
    kl.run_study(model, questions, **BARE).save(tmp_path / "study.json")
    row = kl.Study.load(tmp_path / "study.json").predictions.iloc[0]
    assert (row["source_source_text"], row["source_text"]) == ("a", "b")
    assert row["parts"] == [{"x": 1, "y": 2}]


def test_unknown_answers_stay_unknown_in_a_saved_study(model, tmp_path):
    questions = [
        replace(q, answer=None) if i % 5 == 0 else q for i, q in enumerate(tiny.questions(40))
    ]
    study = kl.run_study(model, questions, label_free=True, **BARE)
    study.save(tmp_path / "study")
    loaded = kl.Study.load(tmp_path / "study")
    assert {type(answer) for answer in loaded.predictions["answer"]} == {int, type(None)}
    pd.testing.assert_frame_equal(loaded.predictions, study.predictions)
    pd.testing.assert_frame_equal(loaded.doubt, study.doubt)


class Wrapper(kl.Edit):
    """Passes unknown attributes on, and needs its origin in every pass."""

    layers = (2,)

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def shift(self, layer, residual, n_options, state):
        return self.inner.shift(layer, residual, n_options, state) / self.origin["d_model"]


def test_a_copy_of_a_users_edit_has_its_origin_from_the_first_pass(model, probes):
    mine = Wrapper(kl.fit_kappa(probes, layers=2))
    methods = {"mine": lambda _: [mine]}
    study = kl.run_study(model, tiny.questions(), methods=methods, alphas=[3], **tiny.NO_EXTRAS)
    assert study.edits["mine"].origin == study.probes.origin
    assert not mine.origin


def test_a_config_may_be_changed_and_takes_whole_floats():
    config = kl.StudyConfig(seeds=2, first_layers=[1.0])
    assert replace(config, seed=10).further_seeds == [11, 12]
    assert repr(config.first_layers) == "[1]"
