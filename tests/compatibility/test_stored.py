"""Files that each release wrote still open, whole, and mean what they meant."""

import json
from dataclasses import fields, replace
from pathlib import Path

import pandas as pd
import pytest
import safetensors
import safetensors.torch
import tiny
import torch
from compatibility.samples import QUESTIONS
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.data.origin import select_split
from kappa_lens.experiments._reproduction import REPRODUCTION_FORMAT
from kappa_lens.study.result import RESULTS_FORMAT
from kappa_lens.study.saving.archive import SCHEMAS
from kappa_lens.utils.disk import storage

RELEASES = sorted(Path(__file__).with_name("stored").iterdir())
OPENERS = {
    "kappa": kl.Kappa.load,
    "study": kl.Study.load,
    "probes": kl.Probes.load,
}


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def stored(release):
    return kl.Study.load(release / "study.safetensors")


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def metadata(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()


def test_every_current_format_has_a_sample():
    files = [metadata(path) for folder in RELEASES for path in folder.glob("*.safetensors")]
    files += [read_json(path) for folder in RELEASES for path in folder.rglob("*.json")]
    current = {kind: storage.FORMATS[kind] for kind in ("kappa", "portable", "probes", "study")}
    current |= {"results": RESULTS_FORMAT, "reproduction": REPRODUCTION_FORMAT}
    assert set(current.items()) <= {(file["kind"], int(file["format"])) for file in files}


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.kind)
def test_a_schema_stores_every_field_of_its_class(schema):
    left_out = {field.name for field in fields(schema.cls)} - set(schema.attributes.values())
    assert left_out <= {"_site"}  # which is this machine's


def test_probes_can_be_fitted_again_on_a_stored_study(stored):
    refitted = kl.fit_probes(stored.activations, progress=False)
    assert_close(refitted.prediction.weight, stored.probes.prediction.weight, atol=0.05, rtol=0.05)


def test_an_edit_keeps_the_span_that_format_2_held_in_its_origin(kappa, tmp_path, monkeypatch):
    kappa.save(path := tmp_path / "edit")
    about, tensors = storage.read(path, "kappa")
    del about["span"]
    about["origin"]["span"] = 5
    monkeypatch.setitem(storage.FORMATS, "kappa", 2)
    path.write_bytes(storage.serialise("kappa", about, tensors))
    assert kl.load_edit(path).span == 5


def test_a_study_writes_the_files_that_it_wrote_then(release, stored, tmp_path):
    stored.write_report(tmp_path)
    assert (
        read_json(release / "results.json").items() <= read_json(tmp_path / "results.json").items()
    )
    for name in ("predictions.csv", "doubt.csv"):
        then, now = (pd.read_csv(folder / name) for folder in (release, tmp_path))
        pd.testing.assert_frame_equal(now[then.columns], then)
    edits = (kl.Kappa.load(folder / "kappa.safetensors") for folder in (release, tmp_path))
    assert tiny.content(next(edits)) == tiny.content(next(edits))


def test_its_probes_and_activations_give_its_results(stored):
    for measure in (kl.measure_gap, kl.measure_geometry):
        found = measure(stored.probes, stored.activations)
        pd.testing.assert_frame_equal(found, stored.layers[found.columns], atol=1e-4)


def test_its_questions_and_format_give_its_prompts(stored):
    prompt_format = kl.PromptFormat(**stored.probes.origin["prompt_format"])
    for prompt in stored.activations.prompts:
        question = prompt.question
        shown = prompt_format.render(question.text, [question.options[i] for i in prompt.order])
        assert shown.removesuffix(f"\n{prompt_format.answer_prefix}") in prompt.text
    texts = [p.question.text for p in stored.activations.prompts if p.rotation == 0]
    assert texts == [question.text for question in QUESTIONS]


@pytest.mark.parametrize("name", ["kappa-3", "kappa-mlp", "caa"])
def test_its_edits_move_the_model_as_they_did(release, stored, model_folder, name):
    model, path = kl.load_model(model_folder, device="cpu"), release / f"{name}.safetensors"
    edit = stored.edits[name] if name == "caa" else kl.Kappa.load(path)
    then = stored.predictions[f"{name}_probabilities"]
    assert not then.equals(stored.predictions["base_probabilities"])
    for prompt, expected in zip(stored.activations.split("test").prompts, then, strict=True):
        found = tiny.option_logits(model, prompt, edit).softmax(-1)
        assert_close(found, torch.tensor(expected)[prompt.order], atol=1e-3, rtol=0)


def test_the_first_portable_edit_opens_whole_and_only_chooses_among_the_labels(model_folder):
    model, folder = kl.load_model(model_folder), RELEASES[1]
    edit = kl.load_edit(folder / "portable.safetensors")
    in_study = replace(kl.Study.load(folder / "study.safetensors").edits["kappa-portable"], alpha=3)
    prompts = kl.collect(model, QUESTIONS[:2], progress=False).prompts
    then = map(torch.tensor, read_json(folder / "portable-logits.txt"))
    for prompt, as_released in zip(prompts, then, strict=True):
        before, after = tiny.option_logits(model, prompt), tiny.option_logits(model, prompt, edit)
        assert not before.allclose(after, atol=1e-3)
        assert_close(after.logsumexp(0), before.logsumexp(0))
        assert after.equal(tiny.option_logits(model, prompt, in_study))
        in_stream = tiny.option_logits(model, prompt, replace(edit, in_stream=True))
        assert_close(in_stream, as_released, atol=1e-3, rtol=0)


@pytest.mark.parametrize("release", RELEASES[2:], ids=lambda folder: folder.name)
def test_its_portable_edit_moves_the_model_as_it_did(release, model_folder):
    model, edit = kl.load_model(model_folder), kl.load_edit(release / "portable.safetensors")
    prompts = kl.collect(model, QUESTIONS[:2], progress=False).prompts
    then = map(torch.tensor, read_json(release / "portable-logits.txt"))
    for prompt, expected in zip(prompts, then, strict=True):
        assert not tiny.option_logits(model, prompt).allclose(expected, atol=1e-3)
        assert_close(tiny.option_logits(model, prompt, edit), expected, atol=1e-3, rtol=0)


def test_an_edit_still_knows_which_questions_it_was_fitted_on(release, stored):
    origin = kl.Kappa.load(release / "kappa-3.safetensors").origin
    unseen = {question.id for question in select_split(QUESTIONS, "test", [origin])}
    assert unseen == set(stored.predictions["id"])


def test_result_files_still_draw(release):
    results = read_json(release / "results.json")
    for key, figure in (("layers", "geometry"), ("methods", "methods"), ("sweep", "layer_sweep")):
        assert getattr(kl.figures, figure)(pd.DataFrame(results[key])).data
    for name in read_json(release / "reproduction/results.json")["experiments"]:
        assert kl.figures.experiment(name, pd.read_csv(release / f"reproduction/{name}.csv")).data


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name)
def test_its_saved_probes_are_its_studys(release):
    study, probes = kl.Study.load(release / "study.safetensors"), release / "probes.safetensors"
    found = kl.measure_gap(kl.Probes.load(probes), study.activations)
    pd.testing.assert_frame_equal(found, study.layers[found.columns], atol=1e-4)


@pytest.mark.parametrize("kind", OPENERS)
def test_a_newer_format_asks_for_an_upgrade(release, kind, tmp_path):
    release = RELEASES[-1] if kind == "probes" else release  # which the first release lacks
    source, path = release / f"{kind}.safetensors", tmp_path / "newer"
    newer = metadata(source) | {"format": str(storage.FORMATS[kind] + 1), "checksum": "another"}
    safetensors.torch.save_file(safetensors.torch.load_file(source), path, newer)
    with pytest.raises(kl.KappaLensError, match=r"has format \d+, .* upgrade kappa_lens"):
        OPENERS[kind](path)


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:-9],
    "one bit": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "description": lambda content: content.replace(b'"description":"{\\"', b'"description":"{\\ '),
    "a key": lambda content: content.replace(b'\\":', b'\\";', 1),
    "no checksum": lambda content: content.replace(b'"checksum"', b'"checksun"'),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", OPENERS)
def test_a_damaged_file_is_refused(release, kind, damage, tmp_path):
    release = RELEASES[-1] if kind == "probes" else release
    name = "kappa-3" if kind == "kappa" else kind
    (path := tmp_path / "file").write_bytes(
        DAMAGE[damage]((release / f"{name}.safetensors").read_bytes())
    )
    with pytest.raises(kl.KappaLensError, match="damaged or unreadable"):
        OPENERS[kind](path)


@pytest.mark.parametrize(
    "change", [lambda t: t.view(torch.int32), lambda t: t.reshape(t.shape[::-1])]
)
def test_the_checksum_covers_a_tensors_type_and_shape(kappa, tmp_path, change):
    kappa.save(path := tmp_path / "edit")
    tensors = {name: t.clone() for name, t in safetensors.torch.load_file(path).items()}
    tensors["1.prediction.weight"] = change(tensors["1.prediction.weight"])
    safetensors.torch.save_file(tensors, tmp_path / "changed", metadata(path))
    with pytest.raises(kl.KappaLensError, match="checksum does not match"):
        kl.Kappa.load(tmp_path / "changed")


@pytest.mark.exhaustive
def test_a_studys_header_does_not_grow_with_its_prompts(study, tmp_path):
    study.save(tmp_path / "study.safetensors")
    assert len(metadata(tmp_path / "study.safetensors")["description"]) < 1000
