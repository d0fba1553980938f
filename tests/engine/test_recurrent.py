"""Mamba and RWKV keep a state of their own kind, in place of keys and values."""

import pytest
import tiny
import torch

import kappa_lens as kl
from kappa_lens.engine.engine import Engine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(tiny.HAS_HOOKED_TRANSFORMER, reason="an earlier Bridge lacks them"),
    pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning"),
]
SETTINGS = {
    "mamba": {"state_size": 4, "tie_word_embeddings": False},
    "rwkv": {"context_length": tiny.CONTEXT},
}


@pytest.fixture(scope="module", params=SETTINGS)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    plain = tiny.hugging_face(request.param, **SETTINGS[request.param])
    for name, weight in plain.named_parameters():
        if "mixer" in name and weight.ndim > 1 and "A_log" not in name:
            weight.data *= 4  # or a random Mamba goes by its last token alone
    plain.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    model = kl.load_model(folder)
    prompts = Engine(model, progress=False).prompts(tiny.questions(3))[::3]
    return model, plain, [list(prompt.tokens) for prompt in prompts]


class Flip(kl.Edit):
    layers = (1,)

    def shift(self, layer, residual, n_options, state):
        return 2 * residual.flip(-1)


@torch.no_grad()
def by_whole_passes(plain, tokens, length):
    for _ in range(length):
        tokens = [
            *tokens,
            int(plain(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()),
        ]
    return tokens[-length:]


def test_our_generation_keeps_the_context(case):
    model, plain, prompts = case
    expected = [by_whole_passes(plain, tokens, 5) for tokens in prompts]
    assert Engine(model, progress=False).generate(prompts, 5) == expected
    forgetful = [[reply[0], *by_whole_passes(plain, reply[:1], 1)] for reply in expected]
    assert forgetful != [reply[:2] for reply in expected]


def test_prompts_of_one_length_do_not_disturb_each_other(case):
    model, plain, prompts = case
    alike = [tokens[-30:] for tokens in prompts]
    expected = [by_whole_passes(plain, tokens, 5) for tokens in alike]
    assert Engine(model, progress=False).generate(alike, 5) == expected


def test_an_edit_follows_the_state(case):
    model, plain, (tokens, *_) = case
    with Flip().applied(plain, at=len(tokens) - 1):
        expected = by_whole_passes(plain, tokens, 5)
    with Flip().applied(plain):
        found = plain.generate(torch.tensor([tokens]), max_new_tokens=5, do_sample=False)
    assert found[0, -5:].tolist() == expected != by_whole_passes(plain, tokens, 5)
    engine = Engine(model, progress=False)
    assert engine.generate([tokens], 5, lambda at: Flip().hooks(model, at=at)) == [expected]


def test_reasoning_and_a_traced_reply_keep_the_context(case):
    model, plain, _ = case
    rows = kl.collect(model, tiny.questions(10), progress=False)
    prompt, decode = rows.prompts[0], model.tokenizer.decode
    probes = kl.fit_probes(rows, progress=False)
    frame = kl.trace_reply(model, probes, prompt.question, edit=Flip(), max_new_tokens=4)
    assert frame["reply"].iloc[0] == decode(by_whole_passes(plain, prompt.tokens, 4))
    with Flip().applied(plain, at=len(prompt.tokens) - 1):
        assert frame["reply"].iloc[-1] == decode(by_whole_passes(plain, prompt.tokens, 4))

    engine = Engine(model, kl.PromptFormat(reasoning=4), progress=False)
    opening = engine.prompter.before_reasoning(engine.prompter.prompt(prompt.question))
    thought = by_whole_passes(plain, opening.tokens, 4)
    assert engine.prompts([prompt.question])[0] == engine.prompter.prompt(
        prompt.question, 0, thought
    )
