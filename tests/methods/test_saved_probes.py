import pandas as pd
import pytest
import tiny
import torch
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.utils.disk import activation_store, storage
from kappa_lens.utils.disk.files import write_file


@pytest.mark.parametrize(
    ("collecting", "fitting"), [({"options": True}, {"mlp": True}), ({"hook_point": "z"}, {})]
)
def test_saved_probes_measure_as_before_and_hold_no_question(model, tmp_path, collecting, fitting):
    questions = tiny.questions()
    rows = kl.collect(model, questions, progress=False, **collecting)
    probes = kl.fit_probes(rows, progress=False, **fitting)
    probes.save(path := tmp_path / "probes")
    loaded = kl.Probes.load(path)
    pd.testing.assert_frame_equal(loaded.to_frame(), probes.to_frame())
    pd.testing.assert_frame_equal(kl.measure_gap(loaded, rows), kl.measure_gap(probes, rows))
    texts = [text for question in questions for text in (question.text, *question.options)]
    assert not [text for text in texts if len(text) > 5 and text.encode() in path.read_bytes()]


def test_loaded_probes_make_the_same_edit_and_know_their_training_questions(model, study, tmp_path):
    study.probes.save(tmp_path / "probes")
    loaded = kl.Probes.load(tmp_path / "probes")
    assert tiny.content(kl.fit_kappa(loaded)) == tiny.content(kl.fit_kappa(study.probes))
    found = kl.evaluate(model, loaded, tiny.questions(40), progress=False).set_index("name")
    expected = study.methods.set_index("name")["accuracy"]["knowledge_probe"]
    assert found["accuracy"]["knowledge_probe"] == pytest.approx(expected)
    with pytest.raises(kl.KappaLensError, match=r"a saved probes, .* kl\.Probes\.load opens it"):
        kl.Study.load(tmp_path / "probes")


def test_saving_a_study_holds_only_a_few_rows_at_a_time(study, tmp_path, monkeypatch):
    sizes, whole = [], activation_store.ActivationStore.whole
    with monkeypatch.context() as patch:
        patch.setattr(activation_store, "_VALUES_PER_CHUNK", 1024)
        patch.setattr(
            activation_store.ActivationStore,
            "whole",
            lambda s: sizes.append(s.shape.numel()) or whole(s),
        )
        study.save(tmp_path / "study")
    assert max(sizes) <= 1024 < study.activations.shape.numel()
    loaded = kl.Study.load(tmp_path / "study").activations
    assert torch.equal(loaded.residuals, study.activations.residuals)
    assert_close(loaded.option_layer(3), study.activations.option_layer(3), atol=0, rtol=0)


def test_the_streamed_file_holds_what_the_librarys_writer_stores(tmp_path):
    values = torch.arange(15.0).view(3, 5)
    kinds = [torch.bool, torch.bfloat16, torch.float64, torch.uint16, torch.complex64]
    tensors = {str(dtype): values.to(dtype) for dtype in kinds}
    tensors |= {"whole": values, "view": values.T, "scalar": values[0, 1], "empty": values[:0]}
    write_file(tmp_path / "library", storage.serialise("study", {"seed": 1}, tensors))
    write_file(tmp_path / "streamed", storage.pieces("study", {"seed": 1}, tensors))
    for name in ("library", "streamed"):
        description, found = storage.read(tmp_path / name, "study")
        assert description == {"seed": 1}
        assert found.keys() == tensors.keys()
        for key, tensor in tensors.items():
            assert (found[key].dtype, found[key].tolist()) == (tensor.dtype, tensor.tolist())
