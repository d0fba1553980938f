"""A portable edit gives the same logits by every route."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tiny
import torch
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def prompts(study):
    return study.activations.split("test").prompts[::4]


def edited(model, edit, tokens):
    return tiny.last_logits(model, tokens, edit.hooks())


def padded(prompts, side, token):
    rows = [torch.tensor(prompt.tokens) for prompt in prompts]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, True, -1, side)
    return tokens.where(tokens >= 0, token), (tokens >= 0).long()


def scores_by_hand(model, edit, prompt):
    tokens, name = torch.tensor([prompt.tokens]), f"blocks.{edit.read_layer}.hook_resid_post"
    residual = model.run_with_cache(tokens, attention_mask=torch.ones_like(tokens))[1][name][0]
    ends = torch.tensor(prompt.option_ends)
    return (residual[ends] @ edit.reader + residual[ends + 1] @ edit.next_reader).detach()


def test_the_labels_share_out_their_probability_and_nothing_else_moves(model, portable, prompts):
    edit = replace(portable, alpha=2.0, model_weight=0.5)
    for prompt in prompts:
        labels, before = list(prompt.option_ids), tiny.last_logits(model, prompt.tokens)
        after = edited(model, edit, prompt.tokens)
        target = 0.5 * before[labels] + 2 * scores_by_hand(model, edit, prompt)
        assert after[labels].argsort().equal(target.argsort())
        assert_close(after[labels].logsumexp(0), before[labels].logsumexp(0), **CLOSE)
        moved = {model.tokenizer.decode(n).strip() for n in (after != before).nonzero()[:, 0]}
        assert moved <= set("ABCD"[: len(labels)])
        if after[labels].sort().values.equal(before[labels].sort().values):
            continue  # they only swapped
        assert_close(after[labels].softmax(0), target.softmax(0), **CLOSE)


@pytest.fixture(scope="module")
def in_stream(model):
    edit = kl.fit_portable(model, tiny.questions(), layers=[2], progress=False)
    return replace(edit, alpha=3.0)


def test_in_the_stream_it_is_the_closed_form_written_by_hand(model, in_stream, prompts):
    effects = []
    for prompt in prompts:
        scores = scores_by_hand(model, in_stream, prompt)

        def write(residual, hook, scores=scores):
            jacobian = in_stream.jacobian[:, : len(scores)]
            jacobian = (jacobian - jacobian.mean(1, keepdim=True)).double()
            wanted = in_stream.alpha * (scores - scores.mean()).double()
            change = torch.linalg.pinv(jacobian.T, rtol=1e-4) @ wanted
            change *= min(1, in_stream.limit * residual[0, -1].norm() / change.norm())
            residual[0, -1] += change

        expected = tiny.last_logits(model, prompt.tokens, [("blocks.2.hook_resid_post", write)])
        effects.append((expected - tiny.last_logits(model, prompt.tokens)).abs().max())
        assert_close(edited(model, in_stream, prompt.tokens), expected, **CLOSE)
    assert max(effects) > 1e-2


ODD_QUESTIONS = [
    kl.Question("Which?", ["one\nAnd more", "two", "three\nOr four\nOr five"], 0),
    kl.Question("Which?", ["a dog", "a cat\n(C) a cow"], 1),
    kl.Question("Which is not here?", ["this", "that"], 1),
]


@pytest.mark.parametrize("writes", ["labels", "stream"])
def test_odd_options_are_scored_as_the_hooks_read_them(model, study, portable, in_stream, writes):
    edit = replace(portable if writes == "labels" else in_stream, alpha=30.0, avoids=["negated"])
    for question in ODD_QUESTIONS:
        prompts = kl.collect(model, [question], progress=False).prompts
        logits = [tiny.option_logits(model, prompt, edit) for prompt in prompts]
        margins = [z[p.answer] - z.mean() for z, p in zip(logits, prompts, strict=True)]
        scored = kl.evaluate(model, edit, [question], split=None, progress=False)
        assert scored["margin"][1] == pytest.approx(torch.stack(margins).mean().item(), abs=2e-3)


def test_a_study_scores_what_the_hooks_do(model):
    def mine(training):
        return [fitted]

    fitted = replace(kl.fit_portable(model, tiny.questions(), progress=False), alpha=30.0)
    settings = {"baselines": [], "controls": False, "alphas": [1], "betas": [0], "progress": False}
    study = kl.run_study(model, tiny.questions(), methods={"mine": mine}, **settings)
    pairs = zip(study.activations.split("test").prompts, study.predictions.iterrows(), strict=True)
    for prompt, (_, row) in pairs:
        for name, edit in (("mine", fitted), ("kappa-portable", study.edits["kappa-portable"])):
            shown = edited(model, edit, prompt.tokens)[list(prompt.option_ids)].softmax(-1)
            assert_close(shown, torch.tensor(row[f"{name}_probabilities"])[prompt.order], **CLOSE)


def test_only_the_answers_token_changes_and_by_under_half_its_norm(model, in_stream, prompts):
    tokens, name = torch.tensor([prompts[0].tokens]), "blocks.2.hook_resid_post"
    before = model.run_with_cache(tokens, names_filter=[name])[1][name][0]
    with replace(in_stream, alpha=1e6).applied(model):
        after = model.run_with_cache(tokens, names_filter=[name])[1][name][0]
    assert after[:-1].equal(before[:-1])
    assert 0.48 < (after - before)[-1].norm() / before[-1].norm() < 0.5


def test_the_papers_edit_can_keep_to_the_answers_token(model, kappa, prompts):
    tokens, at = list(prompts[0].tokens), len(prompts[0].tokens) - 1

    def at_answer(layer, state):
        def hook(residual, hook):
            residual[:, at : at + 1] += kappa.shift(layer, residual[:, at : at + 1], counts, state)

        return f"blocks.{layer}.hook_resid_post", hook

    counts = torch.tensor([len(prompts[0].option_ids)])
    for _ in range(5):
        state = {}
        hooks = [at_answer(layer, state) for layer in [*kappa.reads, *kappa.layers]]
        tokens.append(int(tiny.last_logits(model, tokens, hooks).argmax()))
    settings = {"max_new_tokens": 5, "do_sample": False, "stop_at_eos": False, "verbose": False}
    for use_cache in (True, False):
        with kappa.applied(model, at=at):
            start = torch.tensor([prompts[0].tokens])
            written = model.generate(start, use_past_kv_cache=use_cache, **settings)
        assert written[0].tolist() == tokens


def test_it_composes_with_a_users_hooks_and_leaves_them(model, portable, prompts):
    mine = [("blocks.0.hook_resid_post", lambda residual, hook: residual.roll(1, -1))]
    tokens = prompts[0].tokens
    with model.hooks(fwd_hooks=mine):
        with portable.applied(model):
            both = tiny.last_logits(model, tokens)
        alone = tiny.last_logits(model, tokens)
    assert both.equal(tiny.last_logits(model, tokens, [*mine, *portable.hooks()]))
    assert not both.equal(alone)
    assert not both.equal(edited(model, portable, tokens))


def test_evaluate_takes_it_as_an_edit_or_as_hooks(model, study, portable):
    strong, questions = replace(portable, alpha=1e3), tiny.questions(8)
    settings = {"split": None, "progress": False}
    as_edit = kl.evaluate(model, strong, questions, **settings).set_index("name")
    hooked = kl.evaluate(model, study.probes, questions, fwd_hooks=strong.hooks(), **settings)
    assert as_edit["accuracy"]["kappa-portable"] == hooked["accuracy"][0]


def test_threads_do_not_share_what_they_read(model, portable, prompts):
    expected = [edited(model, portable, prompt.tokens) for prompt in prompts]
    with portable.applied(model), ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda p: model(torch.tensor([p.tokens]))[0, -1].detach(), prompts * 3)
        assert_close(list(found), expected * 3, **CLOSE)


@pytest.fixture(scope="module", params=["llama", "gpt2", "gemma2", "mistral"])
def case(request, tmp_path_factory):
    model = kl.load_model(tiny.save(tmp_path_factory.mktemp("plain"), request.param))
    edit = replace(kl.fit_portable(model, tiny.questions(12), progress=False), alpha=3.0)
    prompts = kl.collect(model, tiny.questions(4), progress=False).prompts[::3]
    expected = [edited(model, edit, prompt.tokens) for prompt in prompts]
    return tiny.hugging_face(request.param), edit, prompts, expected


@pytest.mark.slow
class TestPlainModel:
    def test_a_batch_padded_without_a_mask_as_the_harness_does(self, case):
        plain, edit, prompts, expected = case
        with torch.no_grad(), edit.applied(plain):
            logits = plain(padded(prompts, "right", 0)[0]).logits
        found = [row[len(prompt.tokens) - 1] for row, prompt in zip(logits, prompts, strict=True)]
        assert_close(found, expected, **CLOSE)

    def test_generate_in_a_padded_batch(self, case):
        plain, edit, prompts, expected = case
        tokens, mask = padded(prompts, "left", 1)
        settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        with edit.applied(plain):
            cached, uncached = (
                plain.generate(tokens, attention_mask=mask, use_cache=use, **settings)
                for use in (True, False)
            )
        assert_close(list(cached.logits[0]), expected, **CLOSE)
        assert cached.sequences.equal(uncached.sequences)

    def test_prompts_that_arrive_in_pieces_and_in_turns(self, case):
        plain, edit, prompts, expected = case
        caches, found = [None] * len(prompts), {}
        pieces = [slice(0, -22), slice(-22, -21), slice(-21, -12), slice(-12, None)]
        with torch.no_grad(), edit.applied(plain):
            for piece in pieces:
                for row, prompt in enumerate(prompts):
                    tokens = torch.tensor([prompt.tokens[piece]])
                    output = plain(tokens, past_key_values=caches[row], use_cache=True)
                    caches[row], found[row] = output.past_key_values, output.logits[0, -1]
        assert_close(list(found.values()), expected, **CLOSE)

    def test_the_labels_keep_their_total_under_any_soft_cap(self, case):
        plain, _, prompts, expected = case
        for prompt, after in zip(prompts, expected, strict=True):
            before = plain(torch.tensor([prompt.tokens])).logits[0, -1].detach()
            labels = list(prompt.option_ids)
            assert_close(after.softmax(0)[labels].sum(), before.softmax(0)[labels].sum())


SCALED = {
    "granite": {"logits_scaling": 4.0, "num_key_value_heads": 2},
    "cohere": {"logit_scale": 0.25},
    "minicpm3": {"dim_model_base": 8, "num_key_value_heads": 4, "scale_emb": 1}
    | {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", SCALED)
def test_hooks_and_replays_agree_under_a_scale_on_the_logits(family, tmp_path):
    if family != "granite" and tiny.HAS_HOOKED_TRANSFORMER:
        pytest.skip("needs TransformerLens 4; the earlier Bridge's Cohere differs even unedited")
    settings = SCALED[family] | {"intermediate_size": 48}
    model, questions = kl.load_model(tiny.save(tmp_path, family, **settings)), tiny.questions(3)
    rows = kl.collect(model, questions, progress=False)
    assert_close(rows.lens_logits[:, -1], rows.option_logits, **CLOSE)
    edit = kl.PortableKappa(
        read_layer=1,
        reader=torch.linspace(-1, 1, tiny.WIDTH),
        alpha=0.05,
        origin=rows.origin,
        _locator=Engine(model).locator,
    )
    (outcome,) = Engine(model, options=True, progress=False).steer(
        kl.collect(model, questions, options=True, progress=False).prompts, [edit], ""
    )
    assert not torch.allclose(outcome.option_logits, rows.option_logits, atol=1e-2)
    plain = tiny.hugging_face(family, **settings)
    for prompt, replayed in zip(rows.prompts, outcome.option_logits, strict=True):
        labels = list(prompt.option_ids)
        with torch.no_grad(), edit.applied(plain):
            on_plain = plain(torch.tensor([prompt.tokens])).logits[0, -1, labels]
        assert_close(edited(model, edit, prompt.tokens)[labels], replayed[: len(labels)], **CLOSE)
        assert_close(on_plain, replayed[: len(labels)], **CLOSE)


def test_another_model_is_refused(portable, tmp_path):
    other = kl.load_model(tiny.save(tmp_path, hidden_size=16))
    with pytest.raises(kl.KappaLensError, match="fit it again"):
        edited(other, portable, [5, 6, 7])


def test_a_saved_edit_is_the_same(model, study, portable, prompts, tmp_path):
    portable.save(tmp_path / "portable")
    study.kappa.save(tmp_path / "paper")
    loaded, tokens = kl.load_edit(tmp_path / "portable"), prompts[0].tokens
    assert edited(model, loaded, tokens).equal(edited(model, portable, tokens))
    assert kl.load_edit(tmp_path / "paper").settings == study.kappa.settings
    with pytest.raises(kl.KappaLensError, match=r"kl\.load_edit opens it"):
        kl.Kappa.load(tmp_path / "portable")
