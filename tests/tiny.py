"""Tiny random models of every family, a tokenizer for them, and questions."""

from dataclasses import replace
from functools import cache
from importlib.metadata import version
from unittest.mock import patch

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import kappa_lens as kl
from kappa_lens.data import general

LENS_VERSION = tuple(map(int, version("transformer_lens").split(".")[:2]))
HAS_HOOKED_TRANSFORMER = LENS_VERSION < (4, 0)
CHAT_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
VOCABULARY, WIDTH, DEPTH, CONTEXT, WINDOW = 512, 32, 4, 256, 24
NO_EXTRAS = {"controls": False, "portable": False, "progress": False}  # for a quick study

_LLAMA = {"num_key_value_heads": 2, "intermediate_size": 48}
FAMILIES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 8},
    "mistral": _LLAMA | {"sliding_window": WINDOW},
    "gemma2": _LLAMA | {"head_dim": 8, "final_logit_softcapping": 3.0, "sliding_window": 200},
    "gemma3_text": _LLAMA
    | {"head_dim": 8, "sliding_window": 200}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "phi": {"intermediate_size": 48},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "mixtral": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
}

_DELTA_NET = _LLAMA | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"] * 2},
}
RECENT_FAMILIES = HYBRIDS | {
    "smollm3": _LLAMA | {"no_rope_layers": [1, 0, 1, 0]},
    "phi3": _LLAMA,
    "gemma4_text": _LLAMA
    | {"head_dim": 8, "global_head_dim": 8, "sliding_window": 200}
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
}
if not HAS_HOOKED_TRANSFORMER:
    FAMILIES |= RECENT_FAMILIES

_ROTARY = {"positional_embedding_type": "rotary", "rotary_dim": 8}
_GATED = _ROTARY | {"normalization_type": "RMS", "gated_mlp": True, "n_key_value_heads": 2}
_LOCAL = {"use_local_attn": True, "window_size": WINDOW}
HOOKED_FAMILIES = {
    "gpt2": {},
    "llama": _GATED,
    "qwen3": _GATED | {"use_qk_norm": True},
    "mistral": _GATED | _LOCAL | {"attn_types": ["local"] * DEPTH},
    "gemma2": _GATED
    | _LOCAL
    | {"attn_types": ["local", "global"] * 2, "use_normalization_before_and_after": True}
    | {"output_logits_soft_cap": 3.0, "attn_scores_soft_cap": 5.0},
    "gpt_neox": _ROTARY | {"parallel_attn_mlp": True},
    "mixtral": _GATED | {"num_experts": 4, "experts_per_token": 2},
}
KINDS = [("bridge", family) for family in FAMILIES]
if HAS_HOOKED_TRANSFORMER:
    KINDS += [("hooked", family) for family in HOOKED_FAMILIES]


def tokenizer(chat_template=CHAT_TEMPLATE):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_tokenizer()),
        bos_token="<|begin|>",
        eos_token="<|end|>",
        pad_token="<|end|>",
        chat_template=chat_template,
    )


@cache
def _trained_tokenizer():
    texts = [kl.PromptFormat().render(q.text, q.options) for q in kl.load_questions("demo")]
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|begin|>", "<|end|>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([*texts, *["user assistant A B C"] * 200], trainer)
    return bpe.to_str()


def _randomise(model, seed):
    """Gains and biases too: at their initial 1 and 0 they would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1 or ".b_" in name:
                parameter += 0.2 * noise
            else:
                parameter.copy_(0.15 * noise)
    return model.eval()


def hugging_face(family="llama", seed=0, **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "num_hidden_layers": DEPTH,
        "num_attention_heads": 4,
        "max_position_embeddings": CONTEXT,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": 1,
    }
    config = transformers.AutoConfig.for_model(
        family, **settings | FAMILIES.get(family, {}) | changes
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # a recurrence's decay starts at random
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return _randomise(model, seed)


def save(folder, family="llama", **changes):
    hugging_face(family, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def hooked(family="llama", dtype=torch.float32, **changes):
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    config = HookedTransformerConfig(
        **{"n_layers": DEPTH, "d_model": WIDTH, "n_heads": 4, "d_head": 8, "d_mlp": 48}
        | {"d_vocab": VOCABULARY, "n_ctx": CONTEXT, "act_fn": "silu", "model_name": "tiny"}
        | {"dtype": dtype, "device": "cpu"}
        | HOOKED_FAMILIES[family]
        | changes
    )
    model = _randomise(HookedTransformer(config), seed=0).to(dtype, print_details=False)
    model.tokenizer, model.cfg.tokenizer_prepends_bos = tokenizer(), False
    return model


def build(kind, family, folder, dtype=torch.float32):
    if kind == "hooked":
        return hooked(family, dtype)
    return kl.load_model(save(folder, family), dtype=dtype, device="cpu")


def best_at(probes, layer):
    """The same probes, as if validation had chosen that layer."""
    table = probes.to_frame()
    return replace(probes, validation=table.assign(knowledge_accuracy=table["layer"] == layer))


def questions(count=24):
    """Two, three and four options, of unequal lengths."""
    demo = kl.load_questions("demo")[::3]
    made = []
    for index, question in enumerate(demo[:count]):
        options = [*question.options, "a rather long distractor"]
        right = options.pop(question.answer)
        options = options[: (2, 2, 1, 3)[index % 4]]
        options.insert(answer := index % (len(options) + 1), right)
        text = question.text + " Think." * (index % 3)
        made.append(kl.Question(text, options, answer, id=f"q{index}", category=question.category))
    return made


def marked_questions(count):
    """Questions whose right option ends in "yes", and whose others end in "no"."""

    def marked(question):
        options = [
            f"{o} {'yes' if n == question.answer else 'no'}" for n, o in enumerate(question.options)
        ]
        return replace(question, options=options)

    return list(map(marked, questions(count)))


def small_general_set():
    """The whole set would take most of each study's time, and teach a tiny model no more."""
    few = kl.load_questions("general")[::29]
    return patch.object(general, "general_questions", lambda: few)


def last_logits(model, tokens, hooks=()):
    """One prompt, by the plainest route that a user has."""
    tokens = torch.tensor([tokens])
    with torch.no_grad(), model.hooks(fwd_hooks=list(hooks)):
        return model(tokens, attention_mask=torch.ones_like(tokens))[0, -1]


def option_logits(model, prompt, edit=None):
    hooks = edit.hooks(n_options=len(prompt.option_ids)) if edit else ()
    return last_logits(model, prompt.tokens, hooks)[list(prompt.option_ids)]


def findings(results):
    """A study's results without its timings, as text, in which NaN equals NaN."""
    return repr({key: value for key, value in results.items() if key not in ("seconds", "timings")})


def content(edit):
    """An edit's settings and every bit of its tensors."""
    with torch._tensor_str.printoptions(profile="full", precision=12):
        return edit.settings, repr(vars(edit) | {"origin": None})
