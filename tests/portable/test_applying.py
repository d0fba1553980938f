"""A portable edit gives the same logits by every route."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tiny
import torch
from torch.testing import assert_close

import kappa_lens as kl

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


def test_it_is_the_closed_form_written_by_hand(model, portable, prompts):
    effects = []
    for prompt in prompts:
        count, seen = len(prompt.option_ids), {}

        def read(residual, hook, seen=seen, prompt=prompt):
            seen["scores"] = residual[0, list(prompt.option_ends)] @ portable.reader

        def write(residual, hook, seen=seen, count=count):
            jacobian = portable.jacobian[:, :count]
            jacobian = (jacobian - jacobian.mean(1, keepdim=True)).double()
            wanted = portable.alpha * (seen["scores"] - seen["scores"].mean()).double()
            change = torch.linalg.pinv(jacobian.T, rtol=1e-4) @ wanted
            change *= min(1, portable.limit * residual[0, -1].norm() / change.norm())
            residual[0, -1] += change

        hooks = [(f"blocks.{portable.read_layer}.hook_resid_post", read)]
        hooks += [(f"blocks.{portable.layer}.hook_resid_post", write)]
        expected = tiny.last_logits(model, prompt.tokens, hooks)
        effects.append((expected - tiny.last_logits(model, prompt.tokens)).abs().max())
        assert_close(edited(model, portable, prompt.tokens), expected, **CLOSE)
    assert max(effects) > 1e-2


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


def test_only_the_answers_token_changes_and_by_under_half_its_norm(model, portable, prompts):
    tokens, name = torch.tensor([prompts[0].tokens]), f"blocks.{portable.layer}.hook_resid_post"
    before = model.run_with_cache(tokens, names_filter=[name])[1][name][0]
    with replace(portable, alpha=1e6).applied(model):
        after = model.run_with_cache(tokens, names_filter=[name])[1][name][0]
    assert after[:-1].equal(before[:-1])
    assert 0.48 < (after - before)[-1].norm() / before[-1].norm() < 0.5


@pytest.mark.parametrize(("side", "token"), [("left", 1), ("right", 1), ("right", 0)])
def test_a_padded_batch_equals_its_rows(model, portable, prompts, side, token):
    tokens, mask = padded(prompts, side, token)
    with torch.no_grad(), portable.applied(model):
        logits = model(tokens, attention_mask=mask)
    for row, prompt in zip(logits, prompts, strict=True):
        last = -1 if side == "left" else len(prompt.tokens) - 1
        assert_close(row[last], edited(model, portable, prompt.tokens), **CLOSE)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("by", ["applied", "pairs"])
def test_generate_edits_the_first_token_alone(model, portable, prompts, use_cache, by):
    strong, log = replace(portable, alpha=1e3), []
    tokens = list(prompts[0].tokens)
    for _ in range(4):
        tokens.append(int(edited(model, strong, tokens).argmax()))
    hooks = strong.hooks(log=log)
    with strong.applied(model, log=log) if by == "applied" else model.hooks(fwd_hooks=hooks):
        written = model.generate(
            torch.tensor([prompts[0].tokens]),
            max_new_tokens=4,
            do_sample=False,
            stop_at_eos=False,
            use_past_kv_cache=use_cache,
            verbose=False,
        )
    assert written[0].tolist() == tokens
    assert {firing["position"] for firing in log} == {len(prompts[0].tokens) - 1}


def test_the_papers_edit_can_keep_to_the_answers_token(model, kappa, prompts):
    tokens, at = list(prompts[0].tokens), len(prompts[0].tokens) - 1

    def at_answer(layer, state):
        def hook(residual, hook):
            residual[:, at : at + 1] += kappa.shift(layer, residual[:, at : at + 1], counts, state)

        return f"blocks.{layer}.hook_resid_post", hook

    counts = torch.tensor([kappa.origin["n_options"]])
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

    def test_without_token_ids_it_says_that_it_is_idle(self, case):
        plain, edit, prompts, _ = case
        embedded = plain.get_input_embeddings()(torch.tensor([prompts[0].tokens]))
        with edit.applied(plain), pytest.warns(kl.KappaLensWarning, match="without token ids"):
            plain(inputs_embeds=embedded)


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
