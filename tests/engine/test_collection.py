import traceback
import warnings

import pytest
import tiny
import torch
from torch.testing import assert_close

import kappa_lens as kl
from kappa_lens.engine import kernels
from kappa_lens.engine.batches import packed, runner, unpacked
from kappa_lens.engine.batches.batch import Batch
from kappa_lens.engine.batches.sizes import Sizes

QUESTIONS = tiny.questions(8)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def collect(model, questions=QUESTIONS, **settings):
    return kl.collect(model, questions, progress=False, **settings)


def test_rows_go_by_question_then_rotation_with_empty_slots_marked(model):
    rows = collect(model, QUESTIONS[2:4])
    assert rows.to_frame()[["id", "rotation"]].values.tolist() == [
        *(["q2", r] for r in range(2)),
        *(["q3", r] for r in range(4)),
    ]
    assert rows.answers.tolist() == [0, 1, 3, 2, 1, 0]
    assert rows.residuals.shape == (6, tiny.DEPTH, tiny.WIDTH)
    assert rows.option_ids[0, 2:].tolist() == [-1, -1]
    assert rows.option_logits[0, 2:].tolist() == [-torch.inf] * 2


def test_batch_size_and_path_change_nothing(model, monkeypatch):
    expected = collect(model, fast=False)
    monkeypatch.setattr(runner, "sizes_for", lambda model: Sizes(1, 512, 1))
    for found in (collect(model), collect(model, fast=False)):
        assert_close(found.residuals, expected.residuals, **CLOSE)
        assert_close(found.option_logits, expected.option_logits, **CLOSE)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")
def test_both_matrix_kernels_agree(model_folder, monkeypatch):
    model, calls, kernel = kl.load_model(model_folder, device="cpu"), [], kernels._onednn_linear
    monkeypatch.setattr(kernels, "_onednn_linear", lambda *a: calls.append(1) or kernel(*a))
    monkeypatch.setenv("KAPPA_LENS_ONEDNN", "0")
    expected = collect(model)
    assert not calls
    monkeypatch.setenv("KAPPA_LENS_ONEDNN", "1")
    assert_close(collect(model).residuals, expected.residuals, **CLOSE)
    assert calls


def test_packing_runs_fewer_tokens_and_unembeds_only_last_positions(model_folder):
    model, ran, unembedded = kl.load_model(model_folder), [], []
    model.embed.register_forward_hook(lambda _, __, out: ran.append(out.shape[:2].numel()))
    model.unembed.register_forward_hook(lambda _, __, out: unembedded.append(out.shape[:2].numel()))
    rows = collect(model, tiny.questions(40))
    assert sum(ran) < 0.8 * sum(map(len, rows.tokens))
    assert sum(unembedded) <= len(rows) + 7  # the shared opening, and the checks in plain passes


@pytest.mark.parametrize("count", [10, 26])
def test_many_long_options_are_split_into_small_trees(tmp_path, ran, count):
    model = kl.load_model(tiny.save(tmp_path, max_position_embeddings=1024))
    question = kl.Question("Which?", [f"{n} is a rather long one" for n in range(count)], 0)
    found = collect(model, [question])
    assert max(width for _, width in ran) <= 2 * len(found.tokens[0])
    assert_close(found.residuals, collect(model, [question], fast=False).residuals, **CLOSE)


def test_hooked_and_hybrid_models_share_the_prompts_beginnings(tmp_path):
    hooked = tiny.HAS_HOOKED_TRANSFORMER
    model, seen = tiny.hooked() if hooked else tiny.build("bridge", "lfm2", tmp_path), []
    inner = model.blocks[1].mlp.hook_post if hooked else model.blocks[1].mlp.out.original_component
    inner.register_forward_hook(lambda _, __, out: seen.append(out.shape[:2].numel()))
    rows = collect(model, tiny.questions(40))
    assert 0 < sum(seen) < 0.7 * sum(map(len, rows.tokens))


def test_padding_that_goes_wrong_is_noticed_and_given_up(tmp_path, monkeypatch):
    model = kl.load_model(tiny.save(tmp_path, "mistral", sliding_window=40))
    monkeypatch.setattr(unpacked, "positions_in", lambda mask, new: torch.zeros_like(mask))
    with pytest.warns(kl.KappaLensWarning) as caught:
        found = collect(model)
    assert any("beginnings gives other results" in str(warning.message) for warning in caught)
    assert_close(found.residuals, collect(model, fast=False).residuals, **CLOSE)


@pytest.mark.skipif(tiny.HAS_HOOKED_TRANSFORMER, reason="needs TransformerLens 4")
def test_fused_attention_follows_a_small_change_to_the_bridges_own_projections(tmp_path):
    model = tiny.build("bridge", "phi3", tmp_path)
    before = collect(model).residuals
    with torch.no_grad():
        model.blocks[3].attn.v.original_component.weight[0] *= 1.002  # too small for the check
    change = collect(model, fast=False).residuals - before
    assert (collect(model).residuals - before - change).norm() < 0.2 * change.norm()


def test_packing_that_goes_wrong_is_noticed_and_given_up(model_folder, monkeypatch):
    model = kl.load_model(model_folder)
    monkeypatch.setattr(packed, "_causal", lambda n: torch.eye(n, dtype=torch.bool))
    with pytest.warns(kl.KappaLensWarning, match="Packing gives other results"):
        found = collect(model)
    assert_close(found.residuals, collect(model, fast=False).residuals, **CLOSE)


@pytest.mark.filterwarnings("ignore:.*exact path")
@pytest.mark.parametrize("family", ["mpt", "bloom"])
def test_models_with_positions_in_their_attention_bias_stay_exact(tmp_path, family):
    rows = collect(kl.load_model(tiny.save(tmp_path, family)), QUESTIONS[:3])
    referee = tiny.hugging_face(family).requires_grad_(False)
    for logits, prompt in zip(rows.option_logits, rows.prompts, strict=True):
        expected = referee(torch.tensor([prompt.tokens])).logits[0, -1, list(prompt.option_ids)]
        assert_close(logits[: len(expected)], expected, **CLOSE)


def test_only_prompts_past_a_sliding_window_go_unpacked(tmp_path, activations):
    lengths = sorted(map(len, activations.tokens))
    model = kl.load_model(tiny.save(tmp_path, "mistral", sliding_window=lengths[len(lengths) // 2]))
    with pytest.warns(kl.KappaLensWarning, match=r"^\d+ prompts reach past") as caught:
        found = collect(model, tiny.questions())
    assert 0 < int(str(caught[0].message).split()[0]) < len(found)
    assert_close(found.residuals, collect(model, tiny.questions(), fast=False).residuals, **CLOSE)


@pytest.mark.parametrize("position", [-1, -7, 2, lambda prompt: prompt.tokens.index(1) - 1])
@pytest.mark.parametrize("point", ["resid_pre", "resid_mid", "attn_out", "mlp_out", "hook_z"])
def test_any_hook_point_at_any_token(model, point, position):
    rows = collect(model, QUESTIONS[:2], hook_point=point, position=position)
    name = "attn.hook_z" if point == "hook_z" else f"hook_{point}"
    for row, prompt in enumerate(rows.prompts):
        _, cache = model.run_with_cache(torch.tensor([prompt.tokens]))
        at = position(prompt) if callable(position) else position
        assert_close(rows.layer(2)[row], cache[f"blocks.2.{name}"][0, at], **CLOSE)


def test_a_users_hooks_see_one_prompt_a_row_and_know_which(model):
    seen = []

    def mark_the_answer(residual, hook):
        prompts = hook.ctx["prompts"]
        assert [len(prompt.tokens) for prompt in prompts] == [residual.shape[1]] * len(residual)
        seen.extend((prompt.question.id, prompt.rotation) for prompt in prompts)
        residual[:, -1, 0] = torch.tensor([prompt.answer for prompt in prompts])

    rows = collect(model, fwd_hooks=[("blocks.2.hook_resid_post", mark_the_answer)])
    assert rows.layer(2)[:, 0].tolist() == rows.answers.tolist()
    assert len(set(seen)) == len(rows)
    assert len(seen) < len(rows) + 12  # one question also serves to check the fast paths


def test_hooks_already_on_the_model_apply_and_stay(model):
    def ablate_head(z, hook):
        z[:, -1, 1] = 0

    hooks = [("blocks.1.attn.hook_z", ablate_head)]
    with model.hooks(fwd_hooks=hooks):
        first, second = collect(model), collect(model)
    assert_close(first.residuals, second.residuals)
    assert_close(first.residuals, collect(model, fwd_hooks=hooks).residuals)
    expected = tiny.last_logits(model, first.tokens[0], hooks)[first.option_ids[0, :3]]
    assert_close(first.option_logits[0, :3], expected, **CLOSE)
    assert not torch.allclose(first.option_logits, collect(model).option_logits, **CLOSE)


def test_a_hook_that_writes_in_place_does_not_reach_back_a_layer(model):
    hooked = collect(model, fwd_hooks=[("blocks.2.hook_resid_pre", lambda x, hook: x.mul_(2))])
    assert_close(hooked.layer(1), collect(model).layer(1), **CLOSE)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("None of the above", "not rotated in 1 question "),
        ("<|turn|>", "in 1 question .* control tokens"),
    ],
)
def test_a_question_that_is_not_shown_in_the_usual_way_is_reported(model, option, message):
    with pytest.warns(kl.KappaLensWarning, match=message):
        collect(model, [*QUESTIONS, kl.Question("Which?", ["x", option], 0)])


def test_probes_from_another_token_make_no_edit(model):
    with pytest.raises(kl.KappaLensError, match="at the last token"):
        kl.fit_kappa(kl.fit_probes(collect(model, position=-3), progress=False))


@pytest.mark.slow
def test_a_replay_that_ignores_edits_is_noticed_among_large_logits(model_folder, monkeypatch):
    model = kl.load_model(model_folder, dtype="bfloat16")
    head = model.original_model.lm_head.original_component
    head.bias = torch.nn.Parameter(torch.full([tiny.VOCABULARY], 20.0, dtype=torch.bfloat16))
    settings = {"alphas": [3], "betas": [0], "baselines": [], **tiny.NO_EXTRAS}

    def notes():
        with warnings.catch_warnings(action="ignore"):
            return " ".join(kl.run_study(model, tiny.questions(8), **settings).warnings)

    assert "exact path" not in notes()
    replay = Batch.replay

    def unedited(batch, copies, *arguments, **settings):
        if batch.resumes:
            copies = [[intervention.disabled() for intervention in own] for own in copies]
        return replay(batch, copies, *arguments, **settings)

    monkeypatch.setattr(Batch, "replay", unedited)
    assert "Packing gives other results" in notes()
    assert "Replay gives other results" in notes()


def test_lack_of_memory_in_the_check_is_not_blamed_on_the_model(model_folder, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(packed, "_causal", exhausted)
    with pytest.warns(kl.KappaLensWarning, match="^Packing ran out of memory, so a slower"):
        collect(kl.load_model(model_folder))


@pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
def test_the_papers_study_reaches_the_model_in_eight_calls(model):
    depths = []

    def note_the_depth(*_):
        files = [frame.filename for frame in traceback.extract_stack()]
        depths.append(sum(file.startswith(kl.__path__[0]) for file in files) - 1)

    with model.embed.register_forward_pre_hook(note_the_depth):
        kl.run_study(model, tiny.questions(12), alphas=[3], portable=False, progress=False)
    assert 4 < max(depths) <= 8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hook_point": "resid_pots"}, "no hook point 'blocks.0.hook_resid_pots'"),
        ({"fwd_hooks": [("blocks.9.hook_resid_post", print)]}, "no hook point 'blocks.9"),
        ({"fwd_hooks": ("blocks.0.hook_resid_post", print)}, "list of .* pairs"),
        ({"fwd_hooks": [("blocks.0.hook_resid_post", lambda x, hook: x / 0)]}, "NaN or infinite"),
        ({"fwd_hooks": [(lambda name: "hook_zz" in name, print)]}, "filter matches no name"),
        ({"position": slice(None)}, "position is slice.*one token's index"),
        ({"position": None}, "position is None"),
        ({"position": 1.5}, "position is 1.5"),
        ({"position": lambda prompt: torch.tensor([1, 2])}, r"position is \[1, 2\]"),
        ({"position": 500}, "Position 500 is outside"),
        ({"questions": []}, "no questions"),
        ({"questions": [{"text": "?"}]}, "Expected kl.Question"),
    ],
)
def test_bad_input_is_named(model, settings, message):
    with pytest.raises(kl.KappaLensError, match=message):
        collect(model, **settings)


def test_a_plain_hugging_face_model_is_refused_with_the_fix():
    with pytest.raises(kl.KappaLensError, match=r"not LlamaForCausalLM; .*kl.load_model"):
        collect(tiny.hugging_face())
