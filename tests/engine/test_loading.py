"""Checkpoints as people bring them: multimodal, in Mistral's format, quantised, or an adapter."""

import importlib.metadata
import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.engine import checkpoints
from kappa_lens.engine.cache.identity import model_fingerprint
from kappa_lens.engine.load import load_plain_model
from kappa_lens.engine.model import Model

pytestmark = pytest.mark.skipif(tiny.HAS_HOOKED_TRANSFORMER, reason="needs TransformerLens 4")
TOKENS = torch.arange(5, 25)[None]
QUESTIONS = tiny.questions(10)
VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
WIDE = {"hidden_size": 64, "intermediate_size": 128}  # bitsandbytes works in blocks of 64


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def assert_collects_like(model, referee, tolerance=2e-4):
    rows = kl.collect(model, QUESTIONS[:3], progress=False)
    for logits, prompt in zip(rows.option_logits, rows.prompts, strict=True):
        expected = referee(torch.tensor([prompt.tokens])).logits[0, -1, list(prompt.option_ids)]
        assert_close(logits[: len(expected)], expected.float(), atol=tolerance, rtol=tolerance)


def test_qwen_3_5_loads_with_its_vision_tower_and_without_torchvision(tmp_path):
    vision = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": tiny.WIDTH}
    text = tiny.hugging_face("qwen3_5_text").config.to_dict()
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    referee = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    assert_collects_like(kl.load_model(saved(referee, tmp_path)), referee)


def test_the_harness_loads_mistral_3(tmp_path):
    vision = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
    text = tiny.hugging_face("mistral").config.to_dict()
    config = transformers.Mistral3Config(text_config=text, vision_config=vision)
    referee = transformers.Mistral3ForConditionalGeneration(config).eval()
    plain, _ = load_plain_model(str(saved(referee, tmp_path)), "float32", "cpu", False)
    assert_close(plain(TOKENS).logits, referee(TOKENS).logits)
    edit = kl.SteeringVector(1, torch.ones(tiny.WIDTH), 1.0)
    with edit.applied(plain):
        assert not torch.allclose(plain(TOKENS).logits, referee(TOKENS).logits)


@pytest.mark.filterwarnings("ignore:.*sliding window")
def test_a_mistral_folder_keeps_its_chat_template_beside_tekken_json(tmp_path):
    own_data = Path(pytest.importorskip("mistral_common").__file__).with_name("data")
    shutil.copy(max(own_data.glob("tekken*.json")), tiny.save(tmp_path, "mistral") / "tekken.json")
    assert_collects_like(kl.load_model(tmp_path), tiny.hugging_face("mistral"))
    assert load_plain_model(str(tmp_path), "float32", "cpu", False)[1].chat_template


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), **WIDE)


@pytest.fixture(scope="module")
def lora(base, tmp_path_factory):
    """Its folder, and the adapted model."""
    peft, folder = pytest.importorskip("peft"), tmp_path_factory.mktemp("lora")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder)
    return folder, model.eval()


def test_an_adapter_is_loaded_onto_its_base(base, lora):
    folder, referee = lora
    model = kl.load_model(folder)
    assert_collects_like(model, referee)
    assert model.cfg.model_name == str(folder)
    assert not torch.allclose(model(TOKENS), kl.load_model(base)(TOKENS), atol=0.1)
    plain, _ = load_plain_model(str(folder), "float32", "cpu", False)
    assert_close(plain(TOKENS).logits, referee(TOKENS).logits, atol=2e-4, rtol=2e-4)


def test_an_adapter_for_a_deeper_model_is_refused(lora, tmp_path):
    folder = shutil.copytree(lora[0], tmp_path / "lora")
    shallow = tiny.save(tmp_path / "shallow", **WIDE, num_hidden_layers=2)
    config = json.loads((path := folder / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"base_model_name_or_path": str(shallow)}))
    with pytest.raises(kl.KappaLensError, match="no place for 28 of the weights"):
        kl.load_model(folder)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
@pytest.mark.parametrize(("dtype", "adapted"), [("8bit", False), ("4bit", False), ("4bit", True)])
@pytest.mark.exhaustive
def test_a_quantised_model_goes_through_a_whole_study(base, lora, dtype, adapted):
    pytest.importorskip("bitsandbytes")
    folder = lora[0] if adapted else base
    model = kl.load_model(folder, dtype=dtype)
    assert any(not weight.is_floating_point() for weight in model.parameters())
    assert_collects_like(model, load_plain_model(str(folder), dtype, "cpu", False)[0], 0.25)
    study = kl.run_study(model, QUESTIONS, alphas=[2], betas=[0], progress=False)
    exact = kl.collect(kl.load_model(folder), QUESTIONS, progress=False).residuals
    assert 0 < (study.activations.residuals - exact).norm() / exact.norm() < 0.5
    lost = ("exact path", "no gradients", "untrained")
    assert not [note for note in study.warnings if any(words in note for words in lost)]
    parts = kl.attribute_gap(model, study.probes, QUESTIONS, layer=1, progress=False)
    assert parts["gap"].notna().all()


@pytest.mark.parametrize("dtype", ["8bit", "4bit"])
def test_gradients_pass_through_quantised_layers(base, dtype):
    pytest.importorskip("bitsandbytes")
    exact, rough = (
        kl.measure_jacobian(kl.load_model(base, dtype=name), QUESTIONS[:2], progress=False)[0]
        for name in ("float32", dtype)
    )
    assert torch.cosine_similarity(exact.flatten(), rough.flatten(), 0) > 0.6  # else under 0.4


def test_a_users_repacked_model_is_said_to_give_no_gradients(base, monkeypatch):
    pytest.importorskip("bitsandbytes")
    model = kl.load_model(base, dtype="4bit")
    monkeypatch.setattr("kappa_lens.engine.model._is_repacked", lambda weight: True)
    with pytest.warns(kl.KappaLensWarning, match="no gradients .*repacked"):
        kl.measure_jacobian(model, QUESTIONS[:2], progress=False)


@pytest.mark.parametrize("dtype", ["8bit", "4bit"])
def test_a_quantised_model_is_cached_by_its_scales_too(base, dtype, cache_folder, runs):
    pytest.importorskip("bitsandbytes")
    model = kl.load_model(base, dtype=dtype)
    kl.collect(model, QUESTIONS[:2], progress=False)
    runs.clear()
    kl.collect(model, QUESTIONS[:2], progress=False)
    assert not runs
    before, layer = model_fingerprint(Model(model)), model.blocks[0].mlp.out.original_component
    (layer.state.SCB if dtype == "8bit" else layer.weight.quant_state.absmax).mul_(2)
    assert model_fingerprint(Model(model)) != before


@pytest.mark.parametrize(("dtype", "advice"), [("float32", "bfloat16"), ("bfloat16", "8bit")])
def test_lack_of_memory_at_load_names_a_smaller_dtype(model_folder, monkeypatch, dtype, advice):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(checkpoints, "_load_all_weights", full)
    with pytest.raises(kl.KappaLensError, match=f"Memory ran out.*dtype {advice}"):
        kl.load_model(model_folder, dtype=dtype)


def test_an_old_bitsandbytes_is_refused_with_the_version_to_install(model_folder, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata,
        "version",
        lambda name: "0.47.0" if name == "bitsandbytes" else version(name),
    )
    with pytest.raises(kl.KappaLensError, match=r"pip install 'bitsandbytes>=0\.48'"):
        kl.load_model(model_folder, dtype="8bit")
