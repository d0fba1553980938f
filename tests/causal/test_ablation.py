"""Every exact sweep equals a hook written by hand."""

from dataclasses import replace

import pytest
import tiny
import torch
from causal import by_hand
from scipy import stats
from torch.testing import assert_close

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(sliding window|exact path|ranks the|One question)"
)
QUESTIONS = tiny.questions(4)[1:]  # three, two and four options
ONCE = kl.PromptFormat(orders=1)
CLOSE = {"atol": 1e-5, "rtol": 2e-3}


def ablate(model, probes, questions=QUESTIONS, **settings):
    return kl.ablate(model, probes, questions, split=None, progress=False, **settings)


def prompts_of(model, questions=QUESTIONS, prompt_format=None):
    return kl.collect(model, questions, prompt_format=prompt_format, progress=False).prompts


def expected(model, probes, prompts, name, head=None, how="zero", at="last", hooks=lambda _: []):
    """Each prompt's change in the knowledge margin and the model's. `hooks` are an edit's."""

    def runs(prompt):
        return [[-1]] if at == "last" else by_hand.option_tokens(model.tokenizer, prompt)

    def places(prompt):
        return [position for run in runs(prompt) for position in run]

    seen = [by_hand.activations(model, prompt, name) for prompt in prompts]
    mean = torch.cat([a[places(p)] for a, p in zip(seen, prompts, strict=True)]).mean(0)
    changes = []
    for row, prompt in enumerate(prompts):
        values = mean if how == "mean" else 0 * mean
        if how == "resample":  # of two prompts, each can only take from the other
            pairs = zip(runs(prompt), runs(prompts[1 - row]) * 2, strict=False)
            values = seen[1 - row][[n for a, b in pairs for n in by_hand.stretched(b, len(a))]]
        hook = by_hand.setting(name, places(prompt), values, head)
        after = by_hand.margins(model, probes, prompt, [hook, *hooks(prompt)])
        changes.append(after - by_hand.margins(model, probes, prompt, hooks(prompt)))
    return torch.stack(changes)


def assert_row(frame, layer, head, changes):
    row = frame[(frame["layer"] == layer) & (frame["head"].fillna(-1) == (head or -1))].iloc[0]
    knowledge, model = changes.mean(0)
    assert max(abs(knowledge), abs(model)) > 5e-5
    found = torch.tensor([row["knowledge"], row["model"], row["gap"]], dtype=torch.float32)
    assert_close(found, torch.stack([knowledge, model, knowledge - model]), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("over", "at", "layer"),
    [("heads", "last", 1), ("heads", "options", 0), ("attention", "last", 3), ("mlp", "last", 2)],
)
@pytest.mark.exhaustive("gpt2", "qwen3_5")
def test_in_every_family(family, over, at, layer, request):
    model, probes = family
    if any(hybrid in request.node.name for hybrid in tiny.HYBRIDS):
        layer = max(layer, 1)  # the first has no heads
    questions, head = QUESTIONS[:2], 2 if over == "heads" else None
    frame = ablate(model, probes, questions, over=over, at=at, layers=[1, layer])
    name = f"blocks.{layer}.{by_hand.NAMES[over]}"
    changes = expected(model, probes, prompts_of(model, questions), name, head, "mean", at)
    assert_row(frame, layer, head, changes)


@pytest.mark.slow
@pytest.mark.parametrize("at", ["last", "options"])
@pytest.mark.parametrize("how", ["zero", "mean", "resample"])
@pytest.mark.parametrize("over", by_hand.NAMES)
def test_every_kind(model, probes, over, how, at):
    probes, questions, head = tiny.best_at(probes, 2), QUESTIONS[1:], 3 if over == "heads" else None
    frame = ablate(model, probes, questions, over=over, how=how, at=at, prompt_format=ONCE)
    assert len(frame) == tiny.DEPTH * (4 if head else 1)
    assert set(frame["component"]) == {"head" if head else over}
    assert set(frame.query("layer == 3")["knowledge"]) == {0}
    prompts, name = prompts_of(model, questions, ONCE), f"blocks.1.{by_hand.NAMES[over]}"
    assert_row(frame, 1, head, expected(model, probes, prompts, name, head, how, at))


def test_the_interval_is_students_over_questions(model, probes):
    questions = [q for q in tiny.questions(12) if len(q.options) == 3]
    row = ablate(model, probes, questions, over="mlp", how="zero", layers=[1]).iloc[0]
    changes = expected(model, probes, prompts_of(model, questions), "blocks.1.hook_mlp_out")
    interval = stats.ttest_1samp(changes[:, 1].view(-1, 3).mean(1), 0).confidence_interval()
    assert (row["model_low"], row["model_high"]) == pytest.approx(interval, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("at", ["last", "options"])
@pytest.mark.parametrize("name", ["kappa", "caa", "portable"])
def test_under_an_edit(model, study, kappa, portable, name, at):
    caa = kl.SteeringVector(1, torch.linspace(-1, 1, tiny.WIDTH), 2.0, span=5)
    edit = {"kappa": kappa, "caa": caa, "portable": replace(portable, read_layer=1)}[name]
    probes, prompts = tiny.best_at(study.probes, 2), prompts_of(model, QUESTIONS[:2])

    def hooks(prompt):
        return edit.hooks(n_options=len(prompt.order))

    frame = ablate(model, probes, QUESTIONS[:2], how="zero", at=at, edit=edit)
    for layer in (0, 3 if at == "last" else 2):
        point = f"blocks.{layer}.attn.hook_z"
        edited = expected(model, probes, prompts, point, 1, at=at, hooks=hooks)
        assert_row(frame, layer, 1, edited)
        carried = (edited - expected(model, probes, prompts, point, 1, at=at))[:, 1].mean().item()
        found = frame.query(f"layer == {layer} and head == 1")["edit"].item()
        assert found == pytest.approx(carried, abs=1e-5)
    gains = [
        by_hand.margins(model, probes, p, hooks(p)) - by_hand.margins(model, probes, p)
        for p in prompts
    ]
    assert frame["edit_whole"][0] == pytest.approx(torch.stack(gains)[:, 1].mean().item(), abs=1e-5)


@pytest.mark.filterwarnings("ignore:Portable KAPPA stands back, or misreads")
def test_options_of_several_lines_are_read_where_the_hooks_find_them(model, study, portable):
    question = kl.Question("Which?", ["one\nAnd more", "two", "three\nOr four\nOr five"], 0)
    edit, probes = replace(portable, read_layer=1, alpha=30.0), tiny.best_at(study.probes, 2)
    prompts, point = prompts_of(model, [question]), "blocks.2.attn.hook_z"
    frame = ablate(model, probes, [question], how="zero", layers=[2], edit=edit)
    assert_row(
        frame, 2, 1, expected(model, probes, prompts, point, 1, hooks=lambda _: edit.hooks())
    )
    gains = [
        by_hand.margins(model, probes, p, edit.hooks()) - by_hand.margins(model, probes, p)
        for p in prompts
    ]
    assert frame["edit_whole"][0] == pytest.approx(torch.stack(gains)[:, 1].mean().item(), abs=1e-4)


@pytest.mark.parametrize("how", ["mean", "resample"])
def test_a_users_hooks_apply_throughout(model, probes, how):
    def halve(z, hook):
        z[:, :, 1] *= 0.5

    hooks, questions = [("blocks.1.attn.hook_z", halve)], QUESTIONS[:2]
    settings = {"how": how, "layers": [1], "prompt_format": ONCE}
    given = ablate(model, probes, questions, fwd_hooks=hooks, **settings)
    with model.hooks(fwd_hooks=hooks):
        assert ablate(model, probes, questions, **settings).equals(given)
        changes = expected(model, probes, prompts_of(model, questions, ONCE), hooks[0][0], 1, how)
    assert_row(given, 1, 1, changes)
    assert not given.equals(ablate(model, probes, questions, **settings))


def test_a_study_brings_its_probes_and_test_questions(model, study):
    found = kl.ablate(model, study, over="mlp", progress=False)
    assert found.equals(
        kl.ablate(model, study.probes, tiny.questions(40), over="mlp", progress=False)
    )


def test_resampling_follows_the_seed(model, probes):
    first, again, other = (
        ablate(model, probes, over="mlp", how="resample", seed=seed) for seed in (0, 0, 1)
    )
    assert first.equals(again)
    assert not first.equals(other)


def test_a_small_budget_changes_nothing(model, probes):
    assert ablate(model, probes, over="mlp", memory=1e-9).equals(ablate(model, probes, over="mlp"))


def test_heads_share_calls(model, probes, ran):
    ablate(model, probes, QUESTIONS[:1], how="zero", over="mlp", layers=[0])
    for_one = len(ran)
    ablate(model, probes, QUESTIONS[:1], how="zero")
    assert len(ran) == 2 * for_one


@pytest.mark.parametrize("at", ["last", "options"])
def test_the_approximation_is_the_slope_of_a_small_step(model, probes, at):
    probes, prompts = tiny.best_at(probes, 2), prompts_of(model, QUESTIONS[:2])
    with torch.inference_mode():
        frame = ablate(model, probes, QUESTIONS[:2], how="zero", at=at, approximate=True)
    slopes, name = [], "blocks.1.attn.hook_z"
    for prompt in prompts:
        runs = [[-1]] if at == "last" else by_hand.option_tokens(model.tokenizer, prompt)
        places = [position for run in runs for position in run]
        z = by_hand.activations(model, prompt, name)[places]
        less, more = (
            by_hand.margins(model, probes, prompt, [by_hand.setting(name, places, scale * z, 2)])
            for scale in (0.98, 1.02)
        )
        slopes.append((less - more) / 0.04)
    assert_row(frame, 1, 2, torch.stack(slopes))


def test_the_approximation_says_how_well_it_ranks(model, probes, monkeypatch):
    probes = tiny.best_at(probes, 2)
    exact, rough = (ablate(model, probes, approximate=flag) for flag in (False, True))
    for column, rows in (("model", 16), ("knowledge", 12)):
        correlation = stats.spearmanr(exact[column][:rows], rough[column][:rows]).statistic
        assert rough.attrs["rank_correlation"][column] == pytest.approx(correlation)
    monkeypatch.setattr("kappa_lens.analysis.causal.ablation._LEAST_CORRELATION", 2)
    with pytest.warns(kl.KappaLensWarning, match="ranks the effects on"):
        ablate(model, probes, layers=[3], approximate=True)


def test_the_approximation_says_when_hooks_stop_its_gradients(model, probes):
    def in_place(residual, hook):
        return residual.tanh().mul_(2)

    settings = {"over": "mlp", "layers": [0, 1], "approximate": True}
    detach = [("blocks.2.hook_resid_post", lambda residual, hook: residual.detach())]
    with pytest.warns(kl.KappaLensWarning, match="ranks the effects on"):
        ablate(model, tiny.best_at(probes, 2), fwd_hooks=detach, **settings)
    with pytest.raises(kl.KappaLensError, match="no gradients"):
        ablate(model, probes, fwd_hooks=[("blocks.2.hook_resid_post", in_place)], **settings)


def test_doubtful_input_gets_a_warning(model, probes, portable):
    settings = {"over": "mlp", "layers": 3, "progress": False}
    with pytest.warns(kl.KappaLensWarning, match="One question or group gives no intervals"):
        kl.ablate(model, probes, QUESTIONS[:1], split=None, **settings)
    unknown = kl.PromptFormat(symbols="WXYZ")
    with pytest.warns(kl.KappaLensWarning, match="stands back, or misreads"):
        ablate(model, probes, layers=3, edit=portable, prompt_format=unknown)
    naive, test = replace(probes, origin={}), [replace(q, split="test") for q in tiny.questions(40)]
    with pytest.warns(kl.KappaLensWarning, match="were fitted on, themselves or"):
        kl.ablate(model, naive, test, edit=portable, **settings)


def test_in_bfloat16_a_head_that_writes_nothing_has_no_effect(tmp_path):
    silent = tiny.hugging_face()
    silent.model.layers[1].self_attn.o_proj.weight.data[:, 8:16] = 0
    silent.save_pretrained(tiny.save(tmp_path))
    model = kl.load_model(tmp_path, dtype="bfloat16", device="cpu")
    probes = kl.fit_probes(kl.collect(model, tiny.questions(10), progress=False), progress=False)
    frame = ablate(model, tiny.best_at(probes, 2), how="zero", layers=[0, 1])
    assert frame.index[(frame["model"] == 0) & (frame["knowledge"] == 0)].tolist() == [5]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Head 1 of layer 2 carries a mark in the question to the label that it stands for."""
    folder, raw = tmp_path_factory.mktemp("planted"), tiny.hugging_face(num_key_value_heads=4)
    marks, labels = (tiny.tokenizer().convert_tokens_to_ids(list(pair)) for pair in ("#%", "AB"))
    signs, attention = torch.tensor([1.0, -1.0]), raw.model.layers[2].self_attn
    with torch.no_grad():
        # The residual's first dimension holds the mark, and its second the answer.
        for layer in raw.model.layers:
            layer.self_attn.o_proj.weight[:2] = layer.mlp.down_proj.weight[:2] = 0
        raw.model.embed_tokens.weight[:, :2] = 0
        raw.model.embed_tokens.weight[marks, 0] = 20 * signs
        attention.q_proj.weight[8:16] = attention.v_proj.weight[8:16] = 0
        attention.v_proj.weight[8, 0], attention.o_proj.weight[1, 8] = 5, 5
        raw.lm_head.weight[labels, 1] = 2 * signs
    raw.save_pretrained(tiny.save(folder))
    questions = [
        kl.Question(f"{q.text} {'#%'[n % 2]}", q.options[:2], n % 2)
        for n, q in enumerate(tiny.questions(40))
    ]
    model = kl.load_model(folder, device="cpu")
    rows = kl.collect(model, questions, prompt_format=ONCE, progress=False)
    return model, tiny.best_at(kl.fit_probes(rows, progress=False), 3), questions


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("how", ["zero", "mean", "resample"])
def test_it_finds_a_planted_head(planted, how, approximate):
    frame = ablate(*planted, how=how, approximate=approximate)
    for column in ("model", "knowledge"):
        first, second = frame.nsmallest(2, column).to_dict("records")
        assert (first["layer"], first["head"]) == (2, 1)
        assert first[f"{column}_high"] < min(second[column], 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"over": "head"}, "use one of 'heads'"),
        ({"how": "average"}, "use one of 'mean'"),
        ({"at": -1}, "use one of 'last'"),
        ({"layers": [4]}, "layers from 0 to 3"),
        ({"layers": [1.5]}, "layers from 0 to 3"),
        ({"layers": [False, True, True, False]}, "give a list"),
        ({"edit": kl.SteeringVector(9, torch.ones(tiny.WIDTH), 1.0, span=1)}, "uses layer 9"),
        ({"layers": []}, "give a list"),
        ({"edit": "kappa"}, "Expected kl.Edit"),
        ({"questions": None}, "Only a Study"),
        (
            {"questions": [QUESTIONS[0], replace(QUESTIONS[0], id="z")], "how": "resample"},
            "two questions or more",
        ),
        ({"questions": [kl.Question("?", ["a", "b"])]}, "no answer"),
        ({"questions": [kl.Question("?", list("abcde"), 0)]}, "know 4 options"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(model, probes, ran, settings, message):
    with pytest.raises(kl.KappaLensError, match=message):
        ablate(model, probes, **settings)
    assert not ran


def test_layers_may_be_a_tensor_that_numpy_cannot_read(model, probes):
    layers = torch.tensor([3.0], requires_grad=True)
    assert ablate(model, probes, over="mlp", layers=layers)["layer"].tolist() == [3]
