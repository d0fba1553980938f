"""A saved edit on a Hugging Face model, with no TransformerLens."""

import subprocess
import sys
from dataclasses import replace

import pytest
import tiny
import torch
from command import main
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import kappa_lens as kl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]
CLOSE = {"atol": 1e-3, "rtol": 1e-3}


def fit(folder):
    bridge = kl.load_model(folder)
    rows = kl.collect(bridge, tiny.questions(12), progress=False)
    return bridge, rows, kl.fit_kappa(kl.fit_probes(rows, progress=False), layers=[2, 3], alpha=3)


@pytest.fixture(scope="module")
def fitted(model_folder):
    return fit(model_folder)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_logits_equal_those_under_hooks_in_a_padded_batch(family, tmp_path):
    bridge, rows, kappa = fit(tiny.save(tmp_path, family))
    plain, prompts = tiny.hugging_face(family), rows.prompts[:8]
    tokens = pad_sequence([torch.tensor(p.tokens) for p in prompts], True, padding_value=-1)
    inputs = {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens >= 0).long()}
    before = plain(**inputs).logits
    with kappa.applied(plain):  # which counts the options, though this model has no tokenizer
        logits = plain(**inputs).logits
    for prompt, row in zip(prompts, logits, strict=True):
        found = row[len(prompt.tokens) - 1, list(prompt.option_ids)]
        assert_close(found, tiny.option_logits(bridge, prompt, kappa), **CLOSE)
    assert not torch.allclose(logits, before)
    assert plain(**inputs).logits.equal(before)


def test_generation_is_the_same_with_and_without_a_cache(fitted):
    _, rows, kappa = fitted
    plain, tokens = tiny.hugging_face(), torch.tensor(rows.tokens[:1])
    settings = {"max_new_tokens": 6, "do_sample": False, "attention_mask": torch.ones_like(tokens)}
    with kappa.applied(plain, start=tokens.shape[1] - 1):
        cached, uncached = (plain.generate(tokens, use_cache=c, **settings) for c in (True, False))
    assert cached.equal(uncached)
    assert not cached.equal(plain.generate(tokens, **settings))


def test_another_model_is_refused(fitted):
    other = tiny.hugging_face(num_hidden_layers=5)
    with pytest.raises(kl.KappaLensError, match="depth 5"), fitted[2].applied(other):
        pass


@pytest.mark.skipif(tiny.HAS_HOOKED_TRANSFORMER, reason="alike in both generations")
def test_transformer_lens_is_never_imported(fitted, model_folder, tmp_path):
    fitted[2].save(path := tmp_path / "kappa.safetensors")
    code = f"""
import sys, torch, transformers, kappa_lens as kl
sys.modules["transformer_lens"] = None
model = transformers.AutoModelForCausalLM.from_pretrained({str(model_folder)!r})
with kl.Kappa.load({str(path)!r}).applied(model):
    model(torch.tensor([[5, 6]]))
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.skipif(tiny.HAS_HOOKED_TRANSFORMER, reason="alike in both generations")
@pytest.mark.parametrize("kind", ["the paper's", "portable, in padded batches"])
def test_the_harness_scores_what_we_score(fitted, portable, model_folder, tmp_path, capsys, kind):
    bridge, kappa = fitted[0], replace(fitted[2], beta=6.0) if kind == "the paper's" else portable
    kappa.save(path := tmp_path / "kappa.safetensors")
    assert main(["harness", "--kappa", str(path), "--data", "demo"]) == 1
    assert "name the folder with --model" in capsys.readouterr().err
    assert (
        main(["harness", "--kappa", str(path), "--data", "demo", "--model", str(model_folder)]) == 0
    )
    printed = capsys.readouterr().out
    ours = kl.evaluate(bridge, kappa, kl.load_questions("demo"), progress=False)["accuracy"]
    assert ours[0] != ours[1]
    assert printed.split()[-4:] == ["base", f"{ours[0]:.1%}", "kappa", f"{ours[1]:.1%}"]
