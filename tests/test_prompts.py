import itertools
import random
from dataclasses import replace

import pytest
import tiny

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
QUESTION = kl.Question("Which of these is a fruit?", ["car", "pear", "dog"], 1, id="q")
BARE = tiny.NO_EXTRAS | {"alphas": [1], "betas": [0], "baselines": []}


@pytest.fixture
def show(model, monkeypatch):
    """A question's prompts, under a chat template and a format."""

    def prompts(question=QUESTION, template=tiny.CHAT_TEMPLATE, **settings):
        monkeypatch.setattr(model.tokenizer, "chat_template", template)
        shown = kl.PromptFormat(**settings)
        return kl.collect(model, [question], prompt_format=shown, progress=False).prompts

    return prompts


def test_rotation_r_shows_option_j_plus_r_in_slot_j(show):
    prompts = show()
    assert "(A) pear\n(B) dog\n(C) car<|end|>" in prompts[1].text
    assert [prompt.answer for prompt in prompts] == [1, 0, 2]


def test_options_that_refer_to_others_are_not_rotated(show):
    question = kl.Question("Which?", ["x", "y", "All of the above"], 2)
    assert [prompt.order for prompt in show(question)] == [[0, 1, 2]]


def test_the_papers_protocol_has_its_symbols_and_orders(model):
    def shown(questions, **settings):
        return kl.run_study(
            model, questions, protocol="paper", **BARE | settings
        ).activations.prompts

    questions = [kl.Question(f"Which {i}?", list("wxyz"), 1) for i in range(9)]
    prompts = shown([*questions, QUESTION])
    # The authors shuffle the indices of all permutations with seed 42, and keep eight.
    random.Random(42).shuffle(indices := list(range(24)))
    every = list(itertools.permutations(range(4)))
    assert [tuple(prompt.order) for prompt in prompts[:8]] == [every[i] for i in indices[:8]]
    for prompt in prompts[:8]:
        assert f"({'QKEU'[prompt.answer]}) x" in prompt.text
    assert len({tuple(prompt.order) for prompt in prompts[72:]}) == len(prompts[72:]) == 6
    named = kl.QuestionSet(tuple(questions), "gsm8k")
    unpermuted = shown(named, prompt_format=kl.PromptFormat(symbols="1234"))
    assert len(unpermuted) == 9
    assert "(2) x" in unpermuted[0].text


def test_only_the_plain_format_gains_a_bos_token(model, show, monkeypatch):
    monkeypatch.setattr(model.cfg, "default_prepend_bos", True)
    assert model.tokenizer.decode(show()[0].tokens).startswith("<|turn|>user")
    plain = show(template=None, instruction="Pick.", symbols="QKE")[0]
    assert model.tokenizer.decode(plain.tokens) == (
        "<|begin|>Pick.\nWhich of these is a fruit?\nChoices:\n"
        "(Q) car\n(K) pear\n(E) dog\nAnswer: ("
    )
    assert show(chat=False)[0].tokens == show(template=None)[0].tokens


@pytest.mark.parametrize(
    ("prefix", "ending", "options"),
    [
        ("Answer: (", "(", "A|B|C"),
        ("Answer:", ":", " A| B| C"),
        ("Answer: ", ":", " A| B| C"),
        ("", "\n", "A|B|C"),
    ],
)
def test_each_options_token_is_found_in_context(model, show, prefix, ending, options):
    prompt = show(answer_prefix=prefix)[0]
    assert model.tokenizer.decode(prompt.tokens).endswith(ending)
    assert "|".join(model.tokenizer.decode([token]) for token in prompt.option_ids) == options


def test_a_template_may_reject_a_system_role(show):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    assert show(template=strict + tiny.CHAT_TEMPLATE) == show()


@pytest.mark.parametrize(
    "ending",
    [
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        "<think>{{ '\\n' }}",
    ],
)
def test_the_answer_comes_after_any_thinking_block(show, ending):
    text = show(template=tiny.CHAT_TEMPLATE + ending)[0].text
    assert text.endswith("<think>\n\n</think>\n\nAnswer: (")


def replying(header, start):
    """A template whose written replies have `start` between the header and their text."""
    user = "{% if m.role == 'user' %}<|turn|>{{ m.content }}<|end|>"
    reply = f"{{% else %}}{header}{start}{{{{ m.content }}}}<|end|>{{% endif %}}"
    ending = f"{{% if add_generation_prompt %}}{header}{{% endif %}}"
    return f"{{% for m in messages %}}{user}{reply}{{% endfor %}}{ending}"


# The shapes of gpt-oss's, Mistral v0.3's and GLM's templates.
@pytest.mark.parametrize("start", ["<|channel|>final<|message|>", " ", "{{ '\\n' }}"])
def test_the_reply_begins_as_the_template_begins_one(model, show, start):
    prompt = show(template=replying("<|turn|>assistant", start))[0]
    request = prompt.text.removeprefix("<|turn|>").partition("<|end|>")[0]
    turns = [{"role": "user", "content": request}, {"role": "assistant", "content": "Answer: ("}]
    continued = model.tokenizer.apply_chat_template(
        turns, tokenize=False, continue_final_message=True
    )
    assert prompt.text == continued
    assert not continued.endswith("assistantAnswer: (")
    bare = show(template=replying("<|turn|>assistant", start), continue_reply=False)[0]
    assert bare.text.endswith("assistantAnswer: (")


def test_an_edit_from_before_continued_replies_keeps_its_prompt(
    model, kappa, monkeypatch, runs, tmp_path
):
    monkeypatch.setattr(model.tokenizer, "chat_template", replying("<|turn|>", "<|begin|>"))
    recorded = dict(kappa.origin["prompt_format"])
    del recorded["continue_reply"]
    path = tmp_path / "old.safetensors"
    replace(kappa, origin=kappa.origin | {"prompt_format": recorded}).save(path)
    old = kl.load_edit(path)
    for edit, ending in ((old, "<|turn|>Answer: ("), (kappa, "<|begin|>Answer: (")):
        runs.clear()
        kl.evaluate(model, edit, tiny.questions(4), split=None, progress=False)
        assert runs
        assert all(prompt.text.endswith(ending) for prompt in runs)


@pytest.mark.parametrize(
    "date",
    [
        "strftime_now('%d %b %Y')",
        "strftime_now('%d %b' ~ ' %Y')",
        "date_string | default('today')",
    ],
)
def test_todays_date_stays_out_of_the_prompt(show, date):
    text = show(template=f"{{{{ {date} }}}}" + tiny.CHAT_TEMPLATE)[0].text
    assert text.startswith("26 Jul 2024<|turn|>")


def test_the_reply_starts_where_the_users_text_ends(model, study):
    reply = study.activations.tokens[0][-study.edits["caa"].span :]
    assert model.tokenizer.decode(reply) == "<|end|>\n<|turn|>assistant\nAnswer: ("


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"instruction": "ox " * 300},
            "question q has .* tokens, but the model's context holds 256",
        ),
        ({"symbols": "AB"}, "3 options but there are 2 option symbols"),
        ({"symbols": "AAB"}, "distinct"),
        ({"symbols": ["10", "11", "2"]}, "token of their own"),
    ],
)
def test_bad_prompts_are_refused(show, settings, message):
    with pytest.raises(kl.KappaLensError, match=message):
        show(**settings)
