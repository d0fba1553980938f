"""In half precision the layout of a batch moves the logits, so both sides must take one path."""

import pytest
import tiny
import torch

import kappa_lens as kl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]
QUESTIONS = tiny.questions(60)
NOTHING = [("blocks.1.hook_resid_post", lambda residual, hook: residual)]
KINDS = ["bridge", "hooked"] if tiny.HAS_HOOKED_TRANSFORMER else ["bridge"]


class Idle(kl.Edit):
    layers = (0,)

    def shift(self, layer, residual, n_options, state):
        return torch.zeros_like(residual)


@pytest.fixture(scope="module", params=KINDS)
def coarse(request, model_folder):
    if request.param == "hooked":
        model = tiny.hooked(dtype=torch.bfloat16)
    else:
        model = kl.load_model(model_folder, dtype="bfloat16", device="cpu")
    return model, kl.fit_probes(kl.collect(model, QUESTIONS, progress=False), progress=False)


def test_a_hook_that_does_nothing_makes_no_difference(coarse):
    model, probes = coarse
    fitted = {"probe": probes, "edit": kl.fit_kappa(probes, layers=1)}
    found = kl.evaluate(model, fitted, QUESTIONS, split=None, fwd_hooks=NOTHING, progress=False)
    assert (found[["difference", "difference_low", "difference_high"]] == 0).all(axis=None)


def test_an_edit_that_does_nothing_gains_nothing(coarse, monkeypatch):
    model, _ = coarse
    linear = torch.nn.functional.linear

    def rounds_by_shape(inputs, *arguments):
        """As real kernels do; a tiny model's hardly differ."""
        return linear(inputs, *arguments) * (1 + 2**-7 * (inputs.shape[1] % 2))

    monkeypatch.setattr(torch.nn.functional, "linear", rounds_by_shape)
    found = kl.evaluate(model, Idle(), QUESTIONS, split=None, progress=False)
    assert (found[["gain", "gain_low", "gain_high"]] == 0).all(axis=None)
    settings = {"alphas": [1], "betas": [0], "baselines": [], "controls": False, "progress": False}
    study = kl.run_study(model, QUESTIONS, methods={"idle": lambda _: [Idle()]}, **settings)
    assert study.predictions["idle_probabilities"].equals(study.predictions["base_probabilities"])


def test_attribution_takes_no_rounding_for_an_edit(coarse):
    model, probes = coarse
    push = [("blocks.1.hook_resid_post", lambda residual, hook: residual + 0.1)]
    for hooks, edited in ((NOTHING, []), (push, [1])):
        shares = kl.attribute_gap(
            model, probes, QUESTIONS, layer=3, fwd_hooks=hooks, progress=False
        )
        assert shares.query("component == 'edit'")["layer"].tolist() == edited
