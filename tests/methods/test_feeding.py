"""However a prompt is fed, an edit gives the logits of a plain pass with `at=`."""

import copy
import gc
import random
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import kappa_lens as kl
from kappa_lens.edits.option_lists import transcript
from kappa_lens.engine.batches.unpacked import empty_past
from kappa_lens.engine.model import Model

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
CLOSE = {"atol": 5e-4, "rtol": 1e-3}
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 511, "max_new_tokens": 4}


class Flip(kl.Edit):
    """A user's own, which depends on the number of options."""

    layers = (1,)

    def shift(self, layer, residual, n_options, state):
        return residual.flip(-1) * n_options[:, None, None] / 4


@pytest.fixture(scope="module")
def edits(study, portable):
    in_stream = replace(portable, in_stream=True, layer=portable.read_layer, alpha=30.0)
    jacobian = torch.randn(tiny.WIDTH, 4, generator=torch.Generator().manual_seed(0))
    caa = study.edits["caa"]
    return {
        "kappa": kl.fit_kappa(study.probes, layers=[1, 2], alpha=10, beta=1),
        "own": Flip(),
        "caa": replace(caa, layer=1, multiplier=3 / caa.vector.norm().item()),
        "portable": replace(portable, alpha=30.0),
        "in stream": replace(in_stream, alphabets=["ABCD"], jacobian=jacobian),
    }


@pytest.fixture(params=["kappa", "own", "caa", "portable", "in stream"])
def edit(request, edits):
    return edits[request.param]


@pytest.fixture(scope="module")
def prompts(activations):
    """Of unequal lengths, with two, three and four options."""
    by_count = {len(p.option_ids): list(p.tokens) for p in activations.prompts[:12]}
    assert set(by_count) == {2, 3, 4}
    return by_count


@pytest.fixture
def plain(model, model_folder):
    if not hasattr(model, "adapter"):
        pytest.skip("its edits were fitted on a HookedTransformer")
    return AutoModelForCausalLM.from_pretrained(model_folder)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def logits_of(output):
    return getattr(output, "logits", output)


def reference(model, edit, tokens, count, reply=(), named=False):
    """At the prompt's last token and after each of `reply`, with everything named."""
    ids = torch.tensor([[*tokens, *reply]])
    place = {"at": len(tokens) - 1, "n_options": count}
    # This edit has no one place: it acts wherever a direct answer may come.
    is_anywhere = edit.writes_logits and not named
    with edit.applied(model, **({} if is_anywhere and reply else place)):
        logits = logits_of(model(ids, attention_mask=torch.ones_like(ids)))
    return logits[0, len(tokens) - 1 :]


def greedy(model, edit, tokens, count, length=4):
    reply = []
    for _ in range(length):
        reply.append(int(reference(model, edit, tokens, count, reply)[-1].argmax()))
    return reply


def padded(rows, side, token=1):
    tokens = pad_sequence(list(map(torch.tensor, rows)), True, -1, side)
    return tokens.where(tokens >= 0, token), (tokens >= 0).long()


def test_the_reference_differs_from_no_edit(model, edit, prompts):
    for count, tokens in prompts.items():
        change = reference(model, edit, tokens, count) - tiny.last_logits(model, tokens)
        assert change.abs().max() > 0.05


@pytest.mark.parametrize("by", ["applied", "pairs"])
@pytest.mark.parametrize("way", ["left", "right", "no mask", "zeros", "strings"])
def test_a_padded_batch(model, edit, prompts, way, by):
    rows = list(prompts.values())
    tokens, mask = padded(rows, "left" if way == "left" else "right", 0 if way == "zeros" else 1)
    inputs = {"attention_mask": mask} if way in ("left", "right") else {}
    if way == "strings":
        tokens = list(map(model.tokenizer.decode, rows))
        inputs = {"prepend_bos": False, "padding_side": "right"}
    with edit.applied(model) if by == "applied" else model.hooks(fwd_hooks=edit.hooks()):
        logits = model(tokens, **inputs)
    for (count, row), found in zip(prompts.items(), logits, strict=True):
        last = -1 if way == "left" else len(row) - 1
        assert_close(found[last], reference(model, edit, row, count)[0], **CLOSE)


@pytest.mark.parametrize("use_cache", [True, False])
def test_generation_in_transformer_lens(model, edit, prompts, use_cache):
    settings = {"max_new_tokens": 4, "do_sample": False, "stop_at_eos": False, "verbose": False}
    for count, tokens in prompts.items():
        with model.hooks(fwd_hooks=edit.hooks()):
            found = model.generate(torch.tensor([tokens]), use_past_kv_cache=use_cache, **settings)
        assert found[0, -4:].tolist() == greedy(model, edit, tokens, count)


def as_the_harness_does(plain, edit, tokens, rng, place):
    """With a longer continuation, padded with zeros and given no mask."""
    answered = [*tokens, *tiny.tokenizer().encode("B) a", add_special_tokens=False)]
    with edit.applied(plain, **place):
        return plain(padded([answered, tokens + [7] * 9], "right", 0)[0]).logits[0, len(tokens) - 1]


def in_pieces(plain, edit, tokens, rng, place):
    step = 1 if place else edit.span  # unless it is told, it needs its span in the last piece
    cuts, cache = sorted(rng.sample(range(step, len(tokens) - edit.span, step + 1), 2)), None
    with edit.applied(plain, **place):
        for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
            output = plain(torch.tensor([tokens[start:stop]]), past_key_values=copy.deepcopy(cache))
            cache = output.past_key_values
    return output.logits[0, -1]


def over_a_rolled_back_cache(plain, edit, tokens, rng, place):
    cut = rng.randrange(1, len(tokens) - edit.span)
    with edit.applied(plain, **place):
        cache = plain(torch.tensor([tokens[:cut] + [9] * len(tokens)])).past_key_values
        cache.crop(-len(tokens))
        return plain(torch.tensor([tokens[cut:]]), past_key_values=cache).logits[0, -1]


def compiled(plain, edit, tokens, rng, place):
    fast = torch.compile(plain, backend="eager")
    fast(ids := torch.tensor([tokens]))
    with edit.applied(fast, **place):
        inside = torch.compile(plain, backend="eager")(ids).logits[0, -1]
        assert inside.equal(fast(ids).logits[0, -1])
    return inside


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("way", [as_the_harness_does, in_pieces, over_a_rolled_back_cache])
def test_one_pass_on_a_plain_model(plain, edit, prompts, way, named):
    for seed, (count, tokens) in enumerate([*prompts.items()] * 2):
        place = {"at": len(tokens) - 1} if named else {}
        found = way(plain, edit, tokens, random.Random(seed), place)
        assert_close(found, reference(plain, edit, tokens, count)[0], **CLOSE)


def test_pieces_in_transformer_lens_over_a_copied_cache(model, edit, prompts):
    argument = "past_key_values" if hasattr(model, "adapter") else "past_kv_cache"
    for seed, (count, tokens) in enumerate(prompts.items()):
        ids, cut = torch.tensor([tokens]), random.Random(seed).randrange(1, len(tokens) - edit.span)
        cache, mask = empty_past(Model(model), 1), torch.ones_like(ids)
        # A HookedTransformer's cache holds the mask of its own tokens.
        later_mask = mask if hasattr(model, "adapter") else mask[:, cut:]
        with edit.applied(model, at=len(tokens) - 1):
            model(ids[:, :cut], attention_mask=mask[:, :cut], **{argument: cache})
            rest = {"attention_mask": later_mask, argument: copy.deepcopy(cache)}
            found = model(ids[:, cut:], **rest)[0, -1]
        assert_close(found, reference(model, edit, tokens, count)[0], **CLOSE)


def test_any_of_several_end_tokens_may_pad_a_row(plain, edits, prompts):
    plain.config.eos_token_id = [1, 2]
    with edits["kappa"].applied(plain):
        logits = plain(padded(prompts.values(), "right", 2)[0]).logits
    for (count, row), found in zip(prompts.items(), logits, strict=True):
        assert_close(found[len(row) - 1], reference(plain, edits["kappa"], row, count)[0], **CLOSE)


@pytest.mark.slow
def test_a_lens_model_that_was_compiled_and_run_before(model, edits, prompts):
    ids, fast = torch.tensor([prompts[3]]), torch.compile(model, backend="eager")
    fast(ids)
    for edit in (edits["kappa"], edits["portable"]):
        with edit.applied(fast):
            found = fast(ids, attention_mask=torch.ones_like(ids))[0, -1]
        assert_close(found, reference(model, edit, prompts[3], 3)[0], **CLOSE)


@pytest.mark.slow
def test_a_compiled_model(plain, edits, prompts):
    for edit in (edits["kappa"], edits["portable"]):
        found = compiled(plain, edit, prompts[3], None, {})
        assert_close(found, reference(plain, edit, prompts[3], 3)[0], **CLOSE)


def test_a_cache_that_holds_all_but_the_last_token(plain, edits, prompts):
    ids = torch.tensor([prompts[4]])
    for edit in (edits["kappa"], edits["portable"]):
        with edit.applied(plain):
            cache = plain(ids[:, :-1]).past_key_values
            found = plain(ids[:, -1:], past_key_values=cache).logits[0]
        assert_close(found, reference(plain, edit, prompts[4], 4), **CLOSE)


WAYS = ["cached", "uncached", "static", "chunks", "prefix", "prefix before", "lookup", "draft"]


@pytest.mark.parametrize(
    ("way", "named"), [*((way, False) for way in WAYS), ("chunks", True), ("prefix", True)]
)
def test_generation_in_transformers(plain, edit, prompts, way, named):
    for seed, (count, tokens) in enumerate(prompts.items()):
        ids, cut = torch.tensor([tokens]), random.Random(seed).randrange(3, 12)
        settings = {
            "uncached": {"use_cache": False},
            "static": {"cache_implementation": "static"},
            "chunks": {"prefill_chunk_size": cut},
            # transformers 5.9 cannot look up drafts without an end token.
            "lookup": {"prompt_lookup_num_tokens": 3, "eos_token_id": 511},
            "draft": {"assistant_model": tiny.hugging_face(seed=seed)},
        }.get(way, {})
        if way == "prefix before":
            settings["past_key_values"] = plain(ids[:, :cut]).past_key_values
        with edit.applied(plain, **({"at": len(tokens) - 1} if named else {})):
            if way == "prefix":
                settings["past_key_values"] = copy.deepcopy(plain(ids[:, :-20]).past_key_values)
            found = plain.generate(
                ids, output_logits=True, return_dict_in_generate=True, **GREEDY | settings
            )
        reply = found.sequences[0, len(tokens) :].tolist()
        expected = reference(plain, edit, tokens, count, reply[:-1], named)
        assert_close(torch.cat(found.logits), expected, **CLOSE)


def test_start_edits_every_drafted_token(plain, edits, prompts):
    ids, draft = torch.tensor([prompts[3]]), tiny.hugging_face()
    with edits["kappa"].applied(plain, start=ids.shape[1] + 1):
        usual = plain.generate(ids, use_cache=False, **GREEDY | {"max_new_tokens": 8})
        drafted = plain.generate(ids, assistant_model=draft, **GREEDY | {"max_new_tokens": 8})
    assert drafted.equal(usual)
    assert not usual.equal(plain.generate(ids, **GREEDY | {"max_new_tokens": 8}))


def test_beams_keep_their_own_tokens(plain, edit, prompts):
    tokens, mask = padded(prompts.values(), "left")
    settings = GREEDY | {"num_beams": 4, "max_new_tokens": 8, "attention_mask": mask}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    with edit.applied(plain):
        cached, uncached = (plain.generate(tokens, use_cache=c, **settings) for c in (True, False))
    assert_close(cached.logits, uncached.logits, **CLOSE)
    for row, (count, prompt) in enumerate(prompts.items()):
        assert_close(cached.logits[0][4 * row], reference(plain, edit, prompt, count)[0], **CLOSE)


def test_reordered_rows_keep_their_own_questions(plain, edits, prompts):
    edit, (tokens, mask) = edits["portable"], padded(prompts.values(), "left")
    positions, order = (mask.cumsum(-1) - 1).clamp(min=0), torch.tensor([2, 2, 0])
    with edit.applied(plain):
        first = {"attention_mask": mask[:, :-1], "position_ids": positions[:, :-1]}
        cache = plain(tokens[:, :-1], **first).past_key_values
        cache.reorder_cache(order)
        rest = {"attention_mask": mask[order], "position_ids": positions[order, -1:]}
        logits = plain(tokens[order, -1:], past_key_values=cache, **rest).logits
    for found, row in zip(logits, order, strict=True):
        count = list(prompts)[row]
        assert_close(found, reference(plain, edit, prompts[count], count), **CLOSE)


def test_embeddings_serve_once_the_edit_is_told_enough(plain, edits, prompts):
    embedded = plain.get_input_embeddings()(torch.tensor([prompts[4]]))
    with edits["kappa"].applied(plain, n_options=4):
        found = plain(inputs_embeds=embedded).logits[0, -1]
    assert_close(found, reference(plain, edits["kappa"], prompts[4], 4)[0], **CLOSE)


@pytest.mark.parametrize(
    ("name", "call", "place", "cause"),
    [
        ("portable", "embeddings", {}, "inputs_embeds"),
        ("kappa", "embeddings", {}, "pass n_options="),
        ("kappa", "two embedded rows", {"n_options": 3}, "cannot tell padding"),
        ("portable", "old cache", {}, "filled without the edit"),
        ("kappa", "old cache", {"at": 3, "n_options": 3}, "went into the cache without it"),
        ("portable", "generate over an old cache", {}, "options went into the cache"),
    ],
)
def test_an_edit_that_cannot_tell_its_place_says_why(
    plain, edits, prompts, name, call, place, cause
):
    ids = torch.tensor([prompts[3]])
    embedded, old = plain.get_input_embeddings()(ids), plain(ids[:, :-4]).past_key_values
    calls = {
        "embeddings": lambda: plain(inputs_embeds=embedded),
        "two embedded rows": lambda: plain(inputs_embeds=embedded.expand(2, -1, -1)),
        "old cache": lambda: plain(ids[:, -4:], past_key_values=old),
        "generate over an old cache": lambda: plain.generate(ids, past_key_values=old, **GREEDY),
    }
    with pytest.raises(kl.KappaLensError, match=cause), edits[name].applied(plain, **place):
        calls[call]()


def test_start_at_layer(model, edits, prompts):
    if tiny.HAS_HOOKED_TRANSFORMER and hasattr(model, "adapter"):
        pytest.skip("this Bridge has no start_at_layer")
    cache = model.run_with_cache(torch.tensor([prompts[3]]))[1]

    def resumed(layer):
        return model(cache[f"blocks.{layer}.hook_resid_pre"], start_at_layer=layer)[0, -1]

    hooks = edits["own"].hooks(n_options=3)
    resumed(3)  # they are not attached
    with pytest.raises(kl.KappaLensError, match="skips layer 1"), model.hooks(fwd_hooks=hooks):
        resumed(3)
    with edits["own"].applied(model, n_options=3):
        found = resumed(1)
        with pytest.raises(kl.KappaLensError, match="start_at_layer=3 skips layer 1"):
            resumed(3)
    assert_close(found, reference(model, edits["own"], prompts[3], 3)[0], **CLOSE)
    with pytest.raises(kl.KappaLensError, match="start_at_layer"), edits["portable"].applied(model):
        resumed(1)


@pytest.mark.parametrize(
    ("after", "is_answer"),
    [
        *(("fig) x", True), ("B) a. Answer: (B", True), ("B)<|end|>\n", True)),
        *(
            ("B) a<|end|>\n<|turn|>user\nWhy?<|end|>\n<|turn|>assistant\n", False),
            ("B)\nWhy?", False),
        ),
    ],
)
def test_only_the_answers_own_line_may_follow_the_prompt(model, edits, prompts, after, is_answer):
    ids = torch.tensor([prompts[3] + model.tokenizer.encode(after, add_special_tokens=False)])
    with edits["own"].applied(model):
        edited = model(ids, attention_mask=torch.ones_like(ids))
    changed = (edited != model(ids, attention_mask=torch.ones_like(ids)))[0].any(-1)
    assert changed.nonzero()[0] == (len(prompts[3]) if is_answer else ids.shape[1]) - 1


def test_streaming_without_a_cache(model, edits, prompts):
    ids = torch.tensor([prompts[3][:-3]])  # so that only `generate` shows where the prompt ends
    settings = {"max_new_tokens": 4, "do_sample": False, "stop_at_eos": False, "verbose": False}
    with edits["kappa"].applied(model):
        pieces = model.generate_stream(
            ids, use_past_kv_cache=False, max_tokens_per_yield=1, return_type="tokens", **settings
        )
        found = torch.cat(list(pieces), dim=1)
    assert found[0, -4:].tolist() == greedy(model, edits["kappa"], prompts[3][:-3], 3)


def test_a_copy_of_a_model_is_a_model_of_its_own(plain, edits, prompts):
    ids = torch.tensor([prompts[3]])
    unedited = plain.generate(ids, **GREEDY)
    with edits["kappa"].applied(plain):
        edited, twin = plain.generate(ids, **GREEDY), copy.deepcopy(plain)
        assert twin.generate(ids, **GREEDY).equal(unedited)
    with edits["kappa"].applied(twin):
        assert twin.generate(ids, **GREEDY).equal(edited)
    assert not edited.equal(unedited)


def test_virtual_tokens_count_as_part_of_the_sequence(plain, edits, prompts):
    peft, ids = pytest.importorskip("peft"), torch.tensor([prompts[3][:-3]])
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    tuned = peft.get_peft_model(plain, config)
    with edits["own"].applied(tuned):
        settings = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
        found = tuned.generate(input_ids=ids, **settings).logits[0]
    with edits["own"].applied(tuned, at=ids.shape[1] + 3):
        assert_close(found, tuned(input_ids=ids).logits[:, -1], **CLOSE)


def test_a_position_that_no_call_reaches_is_reported(model, edits, prompts):
    with pytest.warns(match="never acted"), edits["kappa"].applied(model, at=250):
        tiny.last_logits(model, prompts[3])


def test_a_generated_token_costs_the_same_after_any_context(plain, edit, prompts, monkeypatch):
    """It counts the tokens that are read or searched for each, once the reply has begun."""
    work = SimpleNamespace(tokens=0)
    for name, size in (("_window", lambda length: length), ("_after", lambda *_: 1)):
        real = getattr(transcript.Transcript, name)

        def counted(self, *arguments, real=real, size=size):
            work.tokens += size(*arguments)
            return real(self, *arguments)

        monkeypatch.setattr(transcript.Transcript, name, counted)
    costs = []
    for context in (0, 120):
        with edit.applied(plain):
            cache = plain(torch.tensor([[40] * context + prompts[3]])).past_key_values
            for step in range(9):
                work.tokens *= step > 1
                plain(torch.tensor([[50]]), past_key_values=cache)
        costs.append(work.tokens)
    assert costs[0] == costs[1] < 10


def test_nothing_is_left_on_a_model_or_keeps_it_alive(model_folder, edits):
    def attachments(model):
        hooks = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())
        return hooks, "generate" in vars(model), "generate" in vars(model.original_model)

    model = kl.load_model(model_folder)
    before, hooks = attachments(model), edits["own"].hooks()
    assert attachments(model) != before
    del hooks
    assert attachments(model) == before
    hooks, alive = edits["own"].hooks(), weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert hooks


def test_hooks_that_are_older_than_the_model_say_so(model_folder, edits, prompts):
    hooks = edits["own"].hooks()
    with pytest.raises(kl.KappaLensError, match=r"call edit.hooks\(\) again"):
        tiny.last_logits(kl.load_model(model_folder), prompts[3], hooks)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("names", [None, ("resid_post", "hook_embed")])
def test_from_cache_reads_each_rows_last_real_token(model, activations, side, names):
    rows = activations.select(list(range(0, 60, 2)))
    tokens, mask = padded(rows.tokens, side)
    wanted = names and (lambda name: name.endswith(names))
    cache = model.run_with_cache(tokens, attention_mask=mask, names_filter=wanted)[1]
    found = kl.Activations.from_cache(cache, rows.answers, rows.option_logits)
    assert_close(found.residuals, rows.residuals, **CLOSE)
    with pytest.raises(kl.KappaLensError, match="where each prompt ends"):
        kl.Activations.from_cache(dict(cache.items()), rows.answers, rows.option_logits)
