import pytest
import tiny
import torch
from torch.testing import assert_close

import kappa_lens as kl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]


@pytest.fixture(scope="module")
def crossed():
    """Layer 1 holds the answer as an exclusive or, far from the origin; layer 0 is noise."""
    generator = torch.Generator().manual_seed(0)
    residuals = torch.randn(900, 2, 8, generator=generator)
    signs = torch.randint(2, (900, 2), generator=generator)
    residuals[:, 1, :2] = 0.3 * residuals[:, 1, :2] + 2 * signs - 1
    logits = residuals[:, 1, 2:4].clone()
    return kl.Activations.from_tensors(5 * residuals + 40, signs[:, 0] ^ signs[:, 1], logits)


def test_it_finds_what_no_linear_probe_can_and_the_edit_writes_it(crossed):
    linear, mlp = (kl.fit_probes(crossed, mlp=is_mlp, progress=False) for is_mlp in (False, True))
    assert kl.measure_gap(linear, crossed)["knowledge_accuracy"].max() < 0.62
    noise, found = kl.measure_gap(mlp, crossed)["knowledge_accuracy"]
    assert noise < 0.62 < 0.95 < found
    test = crossed.split("test")
    edited = test.layer(1) + kl.fit_kappa(mlp).change(test.layer(1))
    assert (edited[:, 2:4].argmax(-1) == test.answers).double().mean() > 0.95


def test_it_fits_where_gradients_are_off(crossed):
    with torch.inference_mode():
        assert kl.fit_probes(crossed, mlp=True, progress=False).best_layer == 1


def test_a_study_compares_it_with_the_linear_probe_and_its_own_controls(model, tmp_path):
    study = kl.run_study(model, tiny.questions(), mlp=True, alphas=[3], betas=[0], progress=False)
    accuracy = study.methods.set_index("name")["accuracy"]
    leads = {(row["name"], row["over"]): row["gain"] for row in study.results["comparisons"]}
    assert leads["mlp_probe", "knowledge_probe"] == pytest.approx(
        accuracy["mlp_probe"] - accuracy["knowledge_probe"]
    )
    assert leads["mlp_probe", "choices_only_mlp"] == pytest.approx(
        accuracy["mlp_probe"] - study.controls["choices_only_mlp_accuracy"]
    )
    edit, prompt = study.edits["kappa-mlp"], study.activations.prompts[0]
    edit.save(tmp_path / "edit.safetensors")
    study.save(tmp_path / "study.safetensors")
    reloaded = kl.Study.load(tmp_path / "study.safetensors").edits["kappa-mlp"]
    for copy in (kl.Kappa.load(tmp_path / "edit.safetensors"), reloaded):
        assert_close(
            tiny.option_logits(model, prompt, copy), tiny.option_logits(model, prompt, edit)
        )


def test_geometry_needs_a_linear_probe(crossed):
    with pytest.raises(kl.KappaLensError, match="needs a linear knowledge probe"):
        kl.measure_geometry(kl.fit_probes(crossed, mlp=True, progress=False), crossed)
