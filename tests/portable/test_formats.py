"""System prompts and examples."""

import json

import pytest
import tiny
from command import main, write_questions

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
EXAMPLE, ASKED = kl.Question("Up?", ["no", "yes"], 1), kl.Question("Down?", ["x", "y"], 0)
SHOWN = {"instruction": "", "system": "Be kind.", "examples": [EXAMPLE]}
FIRST, SECOND = "Up?\nChoices:\n(A) no\n(B) yes", "Down?\nChoices:\n(A) x\n(B) y"
REST = f"<|end|>\n<|turn|>assistant\nAnswer: (B)<|end|>\n<|turn|>user\n{SECOND}<|end|>\n"
REST += "<|turn|>assistant\nAnswer: ("


def text(model, **settings):
    shown = kl.PromptFormat(**SHOWN | settings)
    return kl.collect(model, [ASKED], prompt_format=shown, progress=False).prompts[0].text


def test_they_are_turns_of_a_chat_or_paragraphs_without_one(model):
    assert text(model) == f"<|turn|>system\nBe kind.<|end|>\n<|turn|>user\n{FIRST}{REST}"
    assert text(model, chat=False) == f"Be kind.\n\n{FIRST}\nAnswer: (B)\n\n{SECOND}\nAnswer: ("


@pytest.mark.parametrize(
    "loop",
    [
        "{% for m in messages if m.role != 'system' %}",
        "{% for m in messages %}{{ raise_exception('No.') if m.role == 'system' else '' }}",
    ],
)
def test_a_template_with_no_system_role_gets_it_in_the_first_turn(model, monkeypatch, loop):
    template = tiny.CHAT_TEMPLATE.replace("{% for m in messages %}", loop)
    monkeypatch.setattr(model.tokenizer, "chat_template", template)
    assert text(model) == f"<|turn|>user\nBe kind.\n\n{FIRST}{REST}"


@pytest.mark.parametrize(
    "settings", [{"examples": 2}, {"examples": [kl.Question("?", ["a", "b"])]}, {"system": 3}]
)
def test_bad_ones_are_refused(settings):
    with pytest.raises(kl.KappaLensError, match=next(iter(settings))):
        kl.PromptFormat(**settings)


def test_a_study_leaves_out_its_examples_and_its_edits_remember_them(model, tmp_path):
    questions = tiny.questions(20)
    shown = kl.PromptFormat(instruction="", system="Hi.", examples=questions[2:3])
    settings = {"baselines": [], "controls": False, "alphas": [1], "progress": False}
    study = kl.run_study(model, questions, prompt_format=shown, **settings)
    assert sum(study.results["questions"].values()) == 19
    assert any("examples give away" in warning for warning in study.warnings)
    study.save(tmp_path / "study")
    again = kl.evaluate(model, kl.Study.load(tmp_path / "study"), progress=False).set_index("name")
    assert again["accuracy"].to_dict() == study.methods.set_index("name")["accuracy"].to_dict()


def test_the_flags(model_folder, tmp_path):
    data = write_questions(tmp_path / "questions.json", tiny.questions(20))
    flags = ["--system", "Hi.", "--examples", "1", "--instruction", "", "--baselines", "none"]
    run = ["run", data, "--model", str(model_folder), "--out", str(tmp_path), "--no-controls"]
    assert main([*run, *flags]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["prompt"].startswith("<|turn|>system\nHi.")
    assert results["prompt"].count("Choices:") == 2
    assert sum(results["questions"].values()) == 19
