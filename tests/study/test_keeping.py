"""What a study keeps of the user's work, and what it keeps to itself."""

import random
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import tiny
import torch

import kappa_lens as kl
from kappa_lens.study.saving import stored_edits
from kappa_lens.utils.text import public_name, without_folders

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
BRIEF = tiny.NO_EXTRAS | {"baselines": [], "alphas": [1], "betas": [0]}


class Push(kl.Edit):
    layers = (1,)

    def __init__(self, **more):
        self.vector, self.settings = torch.arange(float(tiny.WIDTH)), {"size": 2}
        vars(self).update(more)

    def shift(self, layer, residual, n_options, state):
        return self.vector.expand_as(residual)


def saved_and_loaded(study, edit, folder):
    replace(study, edits={"mine": edit}).save(folder / "study")
    return kl.Study.load(folder / "study")


def test_an_edit_of_the_users_class_comes_back(model, study, tmp_path):
    edit, prompt = Push(pair=(1, "a")), study.activations.prompts[0]
    found = saved_and_loaded(study, edit, tmp_path).edits["mine"]
    assert (type(found), found.pair) == (Push, (1, "a"))
    assert tiny.option_logits(model, prompt, found).equal(tiny.option_logits(model, prompt, edit))


@dataclass(frozen=True, slots=True)
class Slotted(kl.Edit):
    vector: torch.Tensor
    layers: range = range(1, 3)

    def shift(self, layer, residual, n_options, state):
        return self.vector.expand_as(residual)


def test_an_edit_with_slots_comes_back_with_its_tensors(study, tmp_path):
    found = saved_and_loaded(study, Slotted(torch.ones(tiny.WIDTH)), tmp_path).edits["mine"]
    assert (type(found).__name__, found.layers) == ("Slotted", [1, 2])
    assert found.vector.equal(torch.ones(tiny.WIDTH))


def test_tensors_are_kept_wherever_and_however_an_edit_holds_them(study, tmp_path):
    helper = SimpleNamespace(mean=torch.ones(3))
    helper.itself = helper
    wide = torch.tensor([1 + 2j], dtype=torch.complex128)
    edit = Push(helper=helper, sparse=torch.eye(2).to_sparse(), wide=wide, by_layer={1: wide.real})
    kept = saved_and_loaded(study, edit, tmp_path).edits["mine"].attributes
    assert kept["helper"]["mean"].equal(helper.mean)
    assert kept["sparse"].equal(torch.eye(2))
    assert (kept["wide"].tolist(), kept["by_layer"]["1"].tolist()) == ([[1, 2]], [1])


@pytest.mark.parametrize("why", ["its class is not defined", "it holds code"])
def test_otherwise_its_tensors_and_settings_do(model, study, tmp_path, monkeypatch, why):
    edit = Push(layer=torch.nn.Linear(2, 2), function=print) if why == "it holds code" else Push()
    if why != "it holds code":
        monkeypatch.setattr(stored_edits, "_subclasses", lambda kind: [])
    loaded = saved_and_loaded(study, edit, tmp_path)
    found = saved_and_loaded(loaded, loaded.edits["mine"], tmp_path).edits["mine"]
    assert isinstance(found, kl.StoredEdit)
    assert (found.settings, found.layers) == ({"size": 2}, [1])
    assert found.attributes["vector"].equal(edit.vector)
    if why == "it holds code":
        assert found.attributes["layer"]["weight"].equal(edit.layer.weight)
    with pytest.raises(kl.KappaLensError, match="only the data of your"):
        tiny.option_logits(model, study.activations.prompts[0], found)
    with pytest.warns(match="only the data"):
        assert "mine" not in kl.evaluate(model, loaded, progress=False)["name"].tolist()


def test_no_file_shows_where_the_model_lies(study, model_folder, tmp_path):
    study.write_report(tmp_path)
    study.save(tmp_path / "study")
    study.probes.save(tmp_path / "probes")
    for path in tmp_path.iterdir():
        assert str(model_folder.parent).encode() not in path.read_bytes()


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        *(("org/model", "org/model"), ("./runs/best", "./runs/best"), ("~/runs/best/", "./best")),
        *(("/home/ann/best", "./best"), ("../../ann/best", "./best")),
        ("/home/ann/hub/models--org--model/snapshots/0a1b", "org/model"),
    ],
)
def test_a_models_public_name(given, shown):
    assert public_name(given) == shown


def test_a_failure_is_recorded_without_folders():
    message = "'/home/ann/runs/best' on org/model failed: see https://hub.example/a/b, 1/2"
    assert without_folders(message) == message.replace("/home/ann/runs/", "./")


def with_own_splits(leak):
    """Random answers, where each test question has a copy or a mate among the training ones."""
    rng, splits = random.Random(0), ["train"] * 12 + ["validation"] * 4 + ["test"] * 4
    clean = [
        replace(q, answer=rng.randrange(2), split=split, group=f"g{n}")
        for n, (q, split) in enumerate(zip(tiny.questions(20), splits, strict=True))
    ]
    change = {"group": None} if leak == "copies" else {"text": "Another text?"}
    return clean, [replace(q, id=f"leak{q.id}", split="test", **change) for q in clean[:6]]


@pytest.mark.parametrize("leak", ["copies", "mates"])
def test_test_questions_that_were_fitted_on_are_left_out_and_counted(model, leak):
    clean, leaked = with_own_splits(leak)
    study = kl.run_study(model, clean + leaked, **BRIEF)
    assert set(study.predictions["id"]) == {q.id for q in clean[-4:]}
    assert any(note.startswith("6 test questions have a duplicate") for note in study.warnings)
    with pytest.warns(match="6 test questions have a duplicate"):
        rows = kl.collect(model, clean + leaked, progress=False)
    assert len(rows) == len(study.activations)
    with pytest.warns(match="6 test questions were fitted on"):
        scores = kl.evaluate(model, study, clean + leaked, progress=False)
    assert scores["questions"][0] == 4
    with pytest.raises(kl.KappaLensError, match=r"Too few questions remain: .* --folds"):
        kl.run_study(model, clean[:-4] + leaked, **BRIEF)
