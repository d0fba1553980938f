"""Seeds, LoReFT, and how extras are asked for."""

import json
import statistics
from dataclasses import replace

import pandas as pd
import pytest
import tiny
import torch
from command import main, write_questions
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.data.splits import resplit
from kappa_lens.edits import loreft
from kappa_lens.engine import engine
from kappa_lens.engine.engine import Engine
from kappa_lens.study import methods

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
BARE = tiny.NO_EXTRAS | {"alphas": [3], "betas": [0], "baselines": []}
SPLITS = ["train"] * 20 + ["validation"] * 8 + ["test"] * 12


@pytest.fixture(scope="module")
def questions():
    return [replace(q, split=split) for q, split in zip(tiny.questions(40), SPLITS, strict=True)]


@pytest.fixture
def short_training(monkeypatch):
    monkeypatch.setattr(loreft, "FEWEST_STEPS", 16)


@pytest.mark.exhaustive
def test_each_seed_is_a_whole_study_on_new_splits_of_the_same_sizes(model, questions):
    study = kl.run_study(model, questions, seeds=[4, 9], **BARE)
    plain = kl.run_study(model, questions, **BARE)
    assert repr(study.results["methods"]) == repr(plain.results["methods"])

    by_seed = pd.DataFrame(study.results["seeds"]).set_index(["name", "seed"])
    layers = []
    for seed in (4, 9):
        splits = resplit(questions, SPLITS, seed)
        assert splits != SPLITS
        assert sorted(splits) == sorted(SPLITS)
        moved = [replace(q, split=split) for q, split in zip(questions, splits, strict=True)]
        alone = kl.run_study(model, moved, **BARE)
        for name, accuracy in alone.methods.set_index("name")["accuracy"].items():
            assert by_seed["accuracy"][name, seed] == pytest.approx(accuracy)
        layers.append(alone.probes.best_layer)
        curve = pd.DataFrame(study.results["seed_layers"]).query("seed == @seed")
        assert curve["agr"].tolist() == pytest.approx(alone.layers["agr"].tolist())

    spread = pd.DataFrame(study.results["spread"]).set_index("name").loc["knowledge_probe"]
    accuracies = by_seed["accuracy"]["knowledge_probe"].tolist()
    assert spread["accuracy_std"] == pytest.approx(statistics.stdev(accuracies))
    assert [spread["layer_min"], spread["layer_max"]] == sorted(layers)
    assert "over 2 new splits" in repr(study)
    assert "Over 2 new splits" in study._repr_html_()


def test_new_splits_keep_groups_whole(questions):
    grouped = [replace(q, group=f"g{n // 4}") for n, q in enumerate(questions)]
    splits = resplit(grouped, SPLITS, 1)
    assert all(len(set(splits[start : start + 4])) == 1 for start in range(0, 40, 4))


def test_seeds_collect_only_once(model, questions, monkeypatch):
    collected, read = [], engine.read_activations
    monkeypatch.setattr(
        engine, "read_activations", lambda b, *a: collected.extend(b.prompts) or read(b, *a)
    )
    study = kl.run_study(model, questions, seeds=2, **BARE)
    assert len(collected) == len(study.activations)


@pytest.mark.parametrize("settings", [{"seeds": 2}, {"folds": 3}])
def test_a_method_that_fails_in_a_later_round_is_left_out_with_a_warning(
    model, questions, settings, monkeypatch
):
    rounds = iter(range(3))

    def train(training, engine, layer):
        if next(rounds) == 2:
            raise RuntimeError("a hook worked in place")
        return [kl.fit_kappa(training.probes, layers=layer)]

    monkeypatch.setattr(methods, "train_loreft", train)
    study = kl.run_study(model, questions, extras=["loreft"], **settings, **BARE)
    assert any("LoReFT was left out" in warning for warning in study.warnings)
    assert "loreft" not in [row["name"] for row in study.results["spread"]]
    assert ("loreft" in study.edits) == ("loreft" in study.methods["name"].tolist())


@pytest.mark.usefixtures("short_training")
@pytest.mark.exhaustive
def test_loreft_is_adam_on_whole_passes_under_a_plain_hook(model, questions):
    few = questions[8:]  # twelve training questions, which are one batch
    study = kl.run_study(model, few, extras=["loreft"], **BARE)
    train, layer = study.activations.split("train"), study.edits["loreft"].layer
    assert [layer] == study.edits["kappa-1"].layers
    training = kl.Training(train, study.activations.split("validation"), study.probes, 0)
    edit = loreft.train_loreft(training, Engine(model, progress=False), layer)[-1]
    assert edit.settings["steps"] == 16
    assert edit.settings["rank"] == 3  # of KAPPA's centred logits for four options

    residuals, rate = train.layer(edit.layer), edit.settings["rate"]
    mean, spread = residuals.mean(0), residuals.std(0, correction=0) * tiny.WIDTH**0.5
    span = torch.randn(tiny.WIDTH, 3, generator=torch.Generator().manual_seed(0))
    reader, offset = torch.zeros(tiny.WIDTH, 3), torch.zeros(3)
    groups = [{"params": [reader, offset]}, {"params": [span], "lr": 20 * rate}]
    optimiser = torch.optim.Adam(groups, lr=rate)
    parameters = [parameter.requires_grad_() for parameter in (span, reader, offset)]

    def intervene(residual, hook):
        change = ((residual[:, -1:] - mean) / spread) @ reader + offset
        change = residuals.norm(dim=-1).mean() * change @ torch.linalg.qr(span).Q.T
        return torch.cat([residual[:, :-1], residual[:, -1:] + change], 1)

    hooks = [(f"blocks.{edit.layer}.hook_resid_post", intervene)]
    for _ in range(edit.settings["steps"]):
        with model.hooks(fwd_hooks=hooks):
            logits = torch.stack([model(torch.tensor([p.tokens]))[0, -1] for p in train.prompts])
        loss = cross_entropy(logits, torch.tensor([p.option_ids[p.answer] for p in train.prompts]))
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss, parameters), strict=True
        ):
            parameter.grad = gradient
        optimiser.step()

    for prompt in study.activations.split("test").prompts:
        expected = tiny.last_logits(model, prompt.tokens, hooks)[list(prompt.option_ids)]
        assert_close(tiny.option_logits(model, prompt, edit), expected, atol=2e-3, rtol=0)
        assert not torch.allclose(tiny.option_logits(model, prompt), expected, atol=0.02)
    assert_close(edit.basis.T @ edit.basis, torch.eye(3))
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.usefixtures("short_training")
@pytest.mark.exhaustive
def test_the_command_runs_every_extra_and_reports_loreft_beside_both_kappas(model_folder, tmp_path):
    data = write_questions(tmp_path / "set.json", tiny.questions(32))
    flags = ["--model", str(model_folder), "--out", str(tmp_path), "--baselines", "none"]
    with torch.inference_mode():
        assert main(["run", data, *flags, "--extras", "all", "--seeds", "2"]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert [row["name"] for row in results["loreft"]] == ["kappa", "kappa-portable", "loreft"]
    trained = results["loreft"][-1]
    assert trained["seconds"] == results["timings"]["loreft"]
    harms = [row["kl"] for row in results["texts"] if row["name"] == "loreft"]
    assert trained["text_kl"] == max(harms) > 0
    assert {row["seed"] for row in results["seeds"]} == {1, 2}
    page = (tmp_path / "report.html").read_text()
    for part in (
        "Against a trained edit",
        "on 2 new splits",
        "plot-label_curve",
        "Few-shot prompt",
    ):
        assert part in page


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"extras": ["fewshot"]}, "Unknown extra 'fewshot'.*few_shot"),
        ({"extras": ["held_out_categories"]}, "two or more categories"),
        ({"extras": ["loreft", "few_shot"], "controls": False}, "few_shot is one of the controls"),
        ({"extras": ["loreft"], "methods": {"loreft": list}}, "'loreft' is taken"),
        ({"methods": {3: list}}, "name it with a string"),
        ({"first_layers": [1.5]}, "whole numbers"),
        ({"seeds": 1}, "2 or more"),
        ({"seeds": [3, 3]}, "2 or more"),
        ({"seeds": "many"}, "2 or more"),
        ({"seeds": [1, -2]}, "The seed is -2"),
    ],
)
def test_a_bad_request_stops_before_the_model_is_touched(settings, message):
    questions = [replace(question, category=None) for question in tiny.questions()]
    with pytest.raises(kl.KappaLensError, match=message):
        kl.run_study(None, questions, **settings)
