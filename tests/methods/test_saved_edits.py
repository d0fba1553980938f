import json

import pytest
import safetensors
import safetensors.torch
import tiny
import torch

import kappa_lens as kl


@pytest.fixture
def path(kappa, tmp_path):
    kappa.save(tmp_path / "kappa.safetensors")
    return tmp_path / "kappa.safetensors"


def test_a_loaded_edit_gives_the_same_logits(model, kappa, activations, path):
    loaded = kl.Kappa.load(path)
    assert loaded.settings == kappa.settings
    for prompt in activations.prompts[:12]:
        assert torch.equal(*(tiny.option_logits(model, prompt, edit) for edit in (loaded, kappa)))


def test_an_edit_that_declines_is_saved_and_has_no_hooks(probes, activations, path):
    kl.fit_kappa(probes, layers=[]).save(path)
    assert kl.Kappa.load(path).hooks() == []


def test_the_file_says_where_it_came_from(path):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    about = json.loads(metadata["description"])
    assert (metadata["format"], metadata["version"]) == ("3", kl.__version__)
    assert (about["layers"], about["alpha"], about["beta"]) == ([1, 2], 3, 1)
    assert about["origin"]["model"].endswith("tiny")
    assert about["origin"]["prompt_format"]["answer_prefix"] == "Answer: ("


def test_another_width_is_an_error(path, tmp_path):
    other = kl.load_model(tiny.save(tmp_path / "tiny", hidden_size=16))
    with pytest.raises(kl.KappaLensError, match=r"of width 32, but the model has width 16"):
        tiny.last_logits(other, [5, 6], kl.Kappa.load(path).hooks())


def test_another_name_is_a_warning(path, tmp_path):
    other = kl.load_model(tiny.save(tmp_path / "cousin"))
    with pytest.warns(kl.KappaLensWarning, match=r"fitted on .*tiny, but is applied to .*cousin"):
        tiny.last_logits(other, [5, 6], kl.Kappa.load(path).hooks())


@pytest.mark.parametrize("kind", ["bridge", "hooked"][: 1 + tiny.HAS_HOOKED_TRANSFORMER])
def test_other_weight_processing_is_an_error_both_ways(kind, tmp_path):
    folder = tiny.save(tmp_path, "gpt2")
    raw, processed = (
        tiny.hooked("gpt2") if kind == "hooked" else kl.load_model(folder) for _ in "ab"
    )
    processed.process_weights_() if kind == "hooked" else processed.enable_compatibility_mode()
    for fitted_on, other in ((raw, processed), (processed, raw)):
        activations = kl.collect(fitted_on, tiny.questions(10), progress=False)
        torch.testing.assert_close(activations.lens_logits[:, -1], activations.option_logits)
        kappa = kl.fit_kappa(kl.fit_probes(activations, progress=False))
        tiny.last_logits(fitted_on, [5, 6], kappa.hooks())
        with pytest.raises(kl.KappaLensError, match="other weight processing"):
            tiny.last_logits(other, [5, 6], kappa.hooks())


def test_files_that_cannot_be_read_say_why(path):
    with pytest.raises(kl.KappaLensError, match="holds a saved kappa, not a saved study"):
        kl.Study.load(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(kl.KappaLensError, match="damaged"):
        kl.Kappa.load(path)
    safetensors.torch.save_file({}, path, {"kind": "kappa", "format": "99"})
    with pytest.raises(kl.KappaLensError, match=r"format 99.*upgrade"):
        kl.Kappa.load(path)
    with pytest.raises(kl.KappaLensError, match="no file"):
        kl.Kappa.load(path.with_name("absent"))
