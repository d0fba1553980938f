"""`kappa.hooks()` among a user's own hooks and calls."""

from dataclasses import replace

import pytest
import tiny
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import kappa_lens as kl

POINT = "blocks.1.hook_resid_post"
SAE = torch.randn(2, tiny.WIDTH, 64, generator=torch.Generator().manual_seed(0)) / 6


@pytest.fixture
def tokens(activations):
    return torch.tensor(activations.tokens[:1])


def cached(model, tokens, hooks):
    with torch.no_grad(), model.hooks(fwd_hooks=hooks):
        return model.run_with_cache(tokens)[1][POINT]


def hook_count(model):
    return sum(len(point.fwd_hooks) for point in set(model.hook_dict.values()))


def test_every_way_of_attaching_gives_the_same_logits(model, kappa, tokens):
    expected = model.run_with_hooks(tokens, fwd_hooks=kappa.hooks())
    assert_close(expected[:, :-1], model(tokens)[:, :-1])
    assert not torch.allclose(expected[:, -1], model(tokens)[:, -1], atol=1e-3)
    with model.hooks(fwd_hooks=kappa.hooks()):
        assert_close(model.run_with_cache(tokens)[0], expected)
    with kappa.applied(model):
        assert_close(model(tokens), expected)
    for name, function in kappa.hooks():
        model.add_hook(name, function)
    found = model(tokens)
    model.reset_hooks()
    assert_close(found, expected)


@pytest.mark.parametrize("k", [2, 3, 4])
def test_each_edited_layer_gives_the_prediction_probe_its_target(model, probes, kappa, tokens, k):
    def last(layer, cache):
        return cache[f"blocks.{layer}.hook_resid_post"][0, -1]

    before = model.run_with_cache(tokens)[1]
    with kappa.applied(model, n_options=k):
        after = model.run_with_cache(tokens)[1]
    read, first = kappa.readers[0].layer, kappa.layers[0]
    knowledge = probes.knowledge[read].logits(last(read, before))[:k]
    target = 3 * knowledge + (knowledge - knowledge.mean()).sign()
    for layer in kappa.layers:
        logits = probes.prediction[layer].logits(last(layer, after))[:k]
        assert_close(logits - logits.mean(), target - target.mean(), atol=1e-3, rtol=1e-3)
    # The smallest such change lies in the span of those k options' own contrasts.
    span = probes.prediction[first].weight[:, :k].diff(dim=1)
    change = (last(first, after) - last(first, before)).detach()
    assert_close(span @ span.pinverse() @ change, change, atol=1e-3, rtol=1e-3)


def ablate(residual, hook):
    residual[..., :5] = 0
    return residual


@pytest.mark.parametrize(
    "theirs",
    [
        ablate,
        lambda residual, hook: residual + torch.linspace(-1, 1, tiny.WIDTH),
        lambda residual, hook: torch.cat([residual[:, :-1], residual[:, 3:4]], dim=1),
        lambda residual, hook: (residual @ SAE[0]).relu() @ SAE[1].T,
    ],
    ids=["ablation", "steering", "patching", "autoencoder"],
)
def test_hooks_at_the_same_point_compose_in_either_order(
    model, probes, activations, tokens, theirs
):
    kappa = kl.fit_kappa(probes, layers=1, alpha=3)
    source = model.run_with_cache(tokens)[1][f"blocks.{kappa.readers[0].layer}.hook_resid_post"]

    def ours(residual):
        change = kappa.change(residual[:, -1], read_from=source[:, -1])
        return torch.cat([residual[:, :-1], residual[:, -1:] + change[:, None]], dim=1)

    plain = cached(model, tokens, [])
    first = cached(model, tokens, [*kappa.hooks(), (POINT, theirs)])
    second = cached(model, tokens, [(POINT, theirs), *kappa.hooks()])
    assert_close(first, theirs(ours(plain), None))
    assert_close(second, ours(theirs(plain.clone(), None)))
    assert not torch.allclose(first, second)


def test_gradients_flow_through_the_reader_and_the_edit(model, kappa, tokens):
    direction = torch.linspace(-1, 1, tiny.WIDTH)

    def logit(step):
        nudge = ("blocks.0.hook_resid_pre", lambda residual, hook: residual + step * direction)
        return model.run_with_hooks(tokens, fwd_hooks=[nudge, *replace(kappa, beta=0).hooks()])[
            0, -1, 40
        ]

    step = torch.zeros((), requires_grad=True)
    (gradient,) = torch.autograd.grad(logit(step), step)
    assert gradient.item() == pytest.approx((logit(1e-3) - logit(-1e-3)).item() / 2e-3, rel=0.03)


def test_the_with_form_removes_only_our_hooks_even_after_an_exception(model, kappa, tokens):
    def fail():
        with kappa.applied(model):
            model.add_hook(POINT, ablate)
            raise KeyboardInterrupt

    expected = model.run_with_hooks(tokens, fwd_hooks=[(POINT, ablate)])
    with pytest.raises(KeyboardInterrupt):
        fail()
    found, count = model(tokens), hook_count(model)
    model.reset_hooks()
    assert count == 1
    assert_close(found, expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_are_edited_at_their_own_last_token(model, kappa, activations, side):
    prompts = activations.prompts[:12:2]
    rows = [torch.tensor(prompt.tokens) for prompt in prompts]
    tokens = pad_sequence(rows, batch_first=True, padding_value=1, padding_side=side)
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, padding_side=side)
    assert not mask.all()
    hooks = kappa.hooks(attention_mask=mask, n_options=[len(p.option_ids) for p in prompts])
    logits = model.run_with_hooks(tokens, attention_mask=mask, fwd_hooks=hooks)
    for prompt, row in zip(prompts, logits, strict=True):
        found = row[-1 if side == "left" else len(prompt.tokens) - 1, list(prompt.option_ids)]
        assert_close(found, tiny.option_logits(model, prompt, kappa), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("offset", [-4, -1, 0, 2])
def test_generation_is_the_same_with_the_cache_on_and_off(model, kappa, tokens, offset):
    def generate(cache):
        settings = {"do_sample": False, "stop_at_eos": False, "verbose": False}
        return model.generate(
            tokens, max_new_tokens=8, use_past_kv_cache=cache, **settings
        ).tolist()

    unedited = generate(True)
    with replace(kappa, alpha=30).applied(model, start=tokens.shape[1] + offset):
        assert generate(True) == generate(False) == generate(True) != unedited


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": -1}, "start counts from 0"),
        ({"start": 3, "attention_mask": torch.ones(1, 5)}, "replaces attention_mask"),
        ({"attention_mask": torch.zeros(1, 5)}, "no empty row"),
        ({"attention_mask": torch.ones(1, 5)}, r"has shape \[1, 5\]"),
        ({"n_options": 5}, "handles 2 to 4 options"),
        ({"n_options": [3, 3]}, "2 counts for 1 rows"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_hook(model, kappa, tokens, arguments, message):
    with pytest.raises(kl.KappaLensError, match=message), kappa.applied(model, **arguments):
        model(tokens)
    assert hook_count(model) == 0


class Carry(kl.Edit):
    """Adds the sum of all that it has seen."""

    def __init__(self, reads, layers):
        self.reads, self.layers = reads, layers

    def shift(self, layer, residual, n_options, state):
        state[layer] = residual
        return 0.5 * sum(state.values()).flip(-1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
@pytest.mark.parametrize(
    ("reads", "layers"), [([0, 1], [1]), ([2], [1, 3]), ([], [2, 1, 1]), ([1, 1], [2])]
)
def test_an_edit_is_scored_as_its_hooks_act_however_it_lists_its_layers(model, reads, layers):
    edit = Carry(reads, layers)
    settings = {"alphas": [1], "betas": [0], "baselines": [], "controls": False, "progress": False}
    study = kl.run_study(model, tiny.questions(12), methods={"mine": lambda _: [edit]}, **settings)
    prompts = study.activations.split("test").prompts
    for prompt, scored in zip(prompts, study.predictions["mine_probabilities"], strict=True):
        hooked = tiny.option_logits(model, prompt, edit)
        assert_close(torch.tensor(scored)[prompt.order], hooked.softmax(-1), atol=1e-3, rtol=0)
        assert not torch.allclose(hooked, tiny.option_logits(model, prompt), atol=1e-3)
