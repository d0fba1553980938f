"""Other weights under the same name are noticed."""

import shutil
import warnings

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import kappa_lens as kl
from kappa_lens.engine.checkpoints import checkpoint_digest


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def fitted(request, tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("weights"), request.param)
    rows = kl.collect(kl.load_model(folder), tiny.questions(), progress=False)
    return folder, kl.fit_kappa(kl.fit_probes(rows, progress=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("load", [kl.load_model, AutoModelForCausalLM.from_pretrained])
def test_an_edit_says_so_and_is_quiet_on_its_own(fitted, load, dtype):
    folder, edit = fitted
    model = load(folder, dtype=dtype)
    with warnings.catch_warnings(action="error"), edit.applied(model):
        pass
    for name, weight in getattr(model, "original_model", model).named_parameters():
        if "mlp" in name:
            weight.data *= 1.01
    with pytest.warns(kl.KappaLensWarning, match="other weights"), edit.applied(model):
        pass


def test_a_reproduction_tells_checkpoints_apart_by_their_content(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    before = checkpoint_digest(str(folder))
    assert before == checkpoint_digest(str(model_folder))
    tiny.hugging_face(seed=1).save_pretrained(tmp_path / "other")
    shutil.copyfile(tmp_path / "other/model.safetensors", folder / "model.safetensors")
    shutil.copystat(model_folder / "model.safetensors", folder / "model.safetensors")
    assert checkpoint_digest(str(folder)) != before


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
def test_the_explorer_follows_a_change_of_weights(model, study):
    explorer, weight = kl.explore(model, study), next(model.blocks[2].mlp.parameters())
    before, original = explorer.to_frames()["reply"], weight.data.clone()
    try:
        weight.data[3] += 2
        found, fresh = explorer.to_frames()["reply"], kl.explore(model, study).to_frames()["reply"]
    finally:
        weight.data.copy_(original)
    assert found.equals(fresh)
    assert not found.equals(before)
