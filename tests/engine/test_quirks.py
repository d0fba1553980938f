"""Where TransformerLens or transformers behaves otherwise than one would assume."""

import string
import subprocess

import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.analysis.harness import _row
from kappa_lens.data.prompter import Prompter
from kappa_lens.engine.cache.identity import model_fingerprint, runs_foreign_code
from kappa_lens.engine.generation import end_tokens
from kappa_lens.engine.heads import head_outputs
from kappa_lens.engine.load import load_plain_model
from kappa_lens.engine.model import Model
from kappa_lens.utils.devices import uses_tf32

TOKENS = torch.arange(5, 25)[None]
SMALL = {"num_key_value_heads": 2, "intermediate_size": 48}


@pytest.fixture
def installs(monkeypatch):
    """Commands that would have run. None really does."""
    commands = []
    monkeypatch.setattr(subprocess, "check_call", commands.append)
    return commands


@pytest.fixture
def multimodal(tmp_path, installs):
    text = tiny.hugging_face("gemma3_text").config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    return kl.load_model(tmp_path)


def test_loading_a_multimodal_model_installs_nothing(multimodal, installs):
    assert multimodal.cfg.is_multimodal
    assert installs == []


def test_a_nested_config_is_part_of_the_fingerprint(multimodal):
    before = model_fingerprint(Model(multimodal))
    multimodal.original_model.config.text_config.sliding_window = 4
    assert model_fingerprint(Model(multimodal)) != before


def test_a_folder_wins_over_an_alias_of_the_same_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert kl.load_model(tiny.save("gpt2-small")).cfg.d_model == tiny.WIDTH


@pytest.mark.filterwarnings("ignore:.*exact path")
def test_a_late_edit_works_where_blocks_share_keys_and_values(tmp_path):
    sizes = SMALL | {"num_hidden_layers": 8, "head_dim": 8, "global_head_dim": 8}
    sizes |= {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8}
    sharing = {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 4,
    }
    model = kl.load_model(tiny.save(tmp_path, "gemma4_text", **sizes, **sharing))
    rows = kl.collect(model, tiny.questions(10), progress=False)
    kappa = kl.fit_kappa(kl.fit_probes(rows, progress=False), layers=5, alpha=3)
    found = kl.evaluate(model, kappa, tiny.questions(10), split=None, progress=False)
    right = [tiny.option_logits(model, p, kappa).argmax() == p.answer for p in rows.prompts]
    assert found["accuracy"].iloc[-1] == pytest.approx(sum(right).item() / len(right))


def written(model):
    with torch.no_grad():
        _, cache = model.run_with_cache(TOKENS)
    z, attention = (cache[f"blocks.1.{name}"][:, -1] for name in ("attn.hook_z", "hook_attn_out"))
    return z, attention, head_outputs(Model(model), 1, z, attention)


def test_granites_heads_write_what_ablating_them_removes(tmp_path):
    model = kl.load_model(tiny.save(tmp_path, "granite", residual_multiplier=0.22, **SMALL))
    _, attention, heads = written(model)
    keep = torch.tensor([0, 1, 1, 1])[:, None]
    with model.hooks(fwd_hooks=[("blocks.1.attn.hook_z", lambda z, hook: z * keep)]):
        assert_close(heads[0], attention - written(model)[1])


@pytest.mark.skipif(not tiny.HAS_HOOKED_TRANSFORMER, reason="needs TransformerLens 3")
def test_olmos_heads_pass_through_the_norm_that_follows_them():
    model = tiny.hooked(original_architecture="Olmo2ForCausalLM", n_key_value_heads=None)
    block = model.blocks[1].requires_grad_(False)
    block.attn.b_O.zero_()
    z, attention, heads = written(model)
    unnormed = torch.einsum("phd,hdm->hpm", z, block.attn.W_O)
    assert_close(heads, unnormed * attention / unnormed.sum(0), atol=1e-4, rtol=1e-3)


def test_the_bridges_own_hooks_are_not_the_users(tmp_path):
    model = kl.load_model(tiny.save(tmp_path, "opt", ffn_dim=48, word_embed_proj_dim=tiny.WIDTH))
    assert Model(model).user_points == []
    assert not runs_foreign_code(Model(model))
    model.add_hook("blocks.0.hook_resid_post", lambda residual, hook: None, is_permanent=True)
    assert Model(model).user_points


def test_a_projected_stream_is_refused(tmp_path):
    model = kl.load_model(tiny.save(tmp_path, "opt", ffn_dim=48, word_embed_proj_dim=16))
    with pytest.raises(kl.KappaLensError, match="projects its residual stream"):
        kl.collect(model, tiny.questions(4))


def test_a_reply_ends_where_the_template_ends_its_turn(model, monkeypatch):
    turn = model.tokenizer.convert_tokens_to_ids("<|turn|>")
    assert turn not in end_tokens(Model(model))
    template = tiny.CHAT_TEMPLATE.replace("<|end|>", "<|turn|>")
    monkeypatch.setattr(model.tokenizer, "chat_template", template)
    assert turn in end_tokens(Model(model))
    monkeypatch.setattr(model.tokenizer, "chat_template", "{{ raise_exception('no') }}")
    assert end_tokens(Model(model)) == {model.tokenizer.eos_token_id}


def test_the_newer_switch_for_tf32_is_seen_and_changes_the_fingerprint(model):
    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this PyTorch has only the older switch")
    before = model_fingerprint(Model(model))
    earlier, matmul = torch.backends.cuda.matmul.fp32_precision, torch.backends.cuda.matmul
    assert not uses_tf32(torch.device("cuda"))
    matmul.fp32_precision = "tf32"
    try:
        assert uses_tf32(torch.device("cuda"))
        assert not uses_tf32(torch.device("cpu"))
        assert model_fingerprint(Model(model)) not in (before, None)
    finally:
        matmul.fp32_precision = earlier


def test_a_plain_tokenizer_begins_a_prompt_as_the_bridges_does(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = None
    tokenizer.save_pretrained(tiny.save(tmp_path))
    _, plain = load_plain_model(str(tmp_path), "float32", "cpu", False)
    assert plain.bos_token_id == kl.load_model(tmp_path).tokenizer.bos_token_id


def test_the_harness_keeps_the_space_that_sentencepiece_joins_to_a_symbol():
    pieces = ["<unk>", "<s>", "</s>", "▁", *string.printable.replace(" ", ""), "▁A", "▁B"]
    tokenizer = transformers.LlamaTokenizer(
        vocab={piece: id_ for id_, piece in enumerate(pieces)}, merges=[("▁", "A"), ("▁", "B")]
    )
    prompter = Prompter(tokenizer, kl.PromptFormat(answer_prefix="Answer:"), 2048, True)
    assert _row(prompter.prompt(kl.Question("?", ["x", "y"], 0)), tokenizer)["symbols"] == [
        " A",
        " B",
    ]


def test_an_applied_edit_outlasts_a_cached_pass(model, kappa):
    with kappa.applied(model):
        first, _ = model.run_with_cache(TOKENS)
        assert_close(model(TOKENS), first)
    assert not torch.allclose(model(TOKENS), first)
