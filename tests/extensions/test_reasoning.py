import pytest
import tiny
from torch.testing import assert_close

import kappa_lens as kl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")]
THINKING = kl.PromptFormat(reasoning=5)
CUE = "Let's think step by step."


def test_the_answer_is_read_after_what_the_model_itself_wrote(model):
    rows = kl.collect(model, tiny.questions(4), prompt_format=THINKING, progress=False)
    for prompt, logits in zip(rows.prompts, rows.option_logits, strict=True):
        opening = prompt.text[: prompt.text.index(CUE) + len(CUE)]
        tokens, written = model.tokenizer.encode(opening, add_special_tokens=False), []
        while len(written) < 5:
            if (token := int(tiny.last_logits(model, tokens + written).argmax())) == 1:
                break
            written.append(token)
        thought = model.tokenizer.decode(written, skip_special_tokens=True).rstrip()
        assert prompt.text == f"{opening}{thought}\nAnswer: ("
        expected = tiny.option_logits(model, prompt)
        assert_close(logits[: len(expected)], expected, atol=1e-4, rtol=1e-4)


def test_knowledge_that_only_the_reasoning_holds_is_found(model):
    steps = {}

    def name_the_answer(logits, hook):
        for row, prompt in zip(logits, hook.ctx["prompts"], strict=True):
            if prompt.text.endswith(CUE):
                said = model.tokenizer.encode(f" {'XYZ'[prompt.answer] * 4} Answer: (C<|end|>")
                steps[prompt] = step = steps.get(prompt, -1) + 1
                row[-1, said[min(step, len(said) - 1)]] = 99

    questions, found = kl.load_questions("demo", limit=90), []
    settings = {"fwd_hooks": [("unembed.hook_out", name_the_answer)], "progress": False}
    for prompt_format in (None, kl.PromptFormat(reasoning=20)):
        rows = kl.collect(model, questions, prompt_format=prompt_format, **settings)
        found.append(kl.fit_probes(rows, progress=False).validation["knowledge_accuracy"].max())
    assert found[0] < 0.6 < 0.85 < found[1]
    assert all(prompt.text.count("Answer: (") == 1 for prompt in rows.prompts)


@pytest.mark.usefixtures("cache_folder")
def test_a_study_caches_its_reasoning_and_its_edit_remembers_the_format(model, ran):
    settings = {"prompt_format": THINKING, "alphas": [3], "betas": [0], "progress": False}
    first = kl.run_study(model, tiny.questions(10), **settings)
    ran.clear()
    second = kl.run_study(model, tiny.questions(10), **settings)
    assert not ran
    assert tiny.findings(second.results) == tiny.findings(first.results)
    again = kl.evaluate(model, first, progress=False).set_index("name")["kld"]
    assert again["kappa-3"] == pytest.approx(
        first.methods.set_index("name")["kld"]["kappa-3"], abs=0.01
    )


def test_reasoning_that_cannot_fit_is_refused_before_any_is_written(model, ran):
    with pytest.raises(kl.KappaLensError, match="context"):
        kl.collect(model, tiny.questions(4), prompt_format=kl.PromptFormat(reasoning=tiny.CONTEXT))
    assert not ran


@pytest.mark.parametrize("tokens", [-1, True, 2.5])
def test_reasoning_is_a_number_of_tokens(tokens):
    with pytest.raises(kl.KappaLensError, match="number of tokens"):
        kl.PromptFormat(reasoning=tokens)
