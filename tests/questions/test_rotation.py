"""Which questions are shown in one order only."""

import pytest
from command import main

import kappa_lens as kl

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")

DEPENDENT = [
    *("All of the above.", "none of these", "Both A and B", "A and C", "(a), (b) and (c)"),
    *("Neither", "B and C only", "Options 1 and 2", "None of the other answers", "All are true"),
    *("Both 1 and 2", "Neither (1) nor (2)", "Ninguna de las anteriores", "Todas as anteriores"),
    *("Aucune de ces réponses", "Toutes les réponses ci-dessus", "Nessuna delle precedenti"),
    *("Keine der oben genannten", "Geen van bovenstaande", "Żadne z powyższych", "Hiçbiri"),
    *("Semua benar", "Tất cả các đáp án trên", "Ничего из перечисленного", "جميع ما سبق"),
    *("इनमें से कोई नहीं", "以上都不对。", "上記のいずれでもない", "위의 모든 것 모두"),
]
INDEPENDENT = [
    *("vitamin A and B12", "None", "A", "Both are soft.", "all above sea level", "a + b"),
    *("1 and 2", "All of your plans", "hepatitis A and B", "I and II only", "All"),
    *("Both 1 and 2 are odd", "Todos los días", "Alle Vögel", "Tous les jours", "以上海为中心"),
]


def rotated(model, questions):
    """For each question, whether it is shown in more than one order."""
    prompts = kl.collect(model, questions, progress=False).prompts
    return [sum(prompt.question.text == q.text for prompt in prompts) > 1 for q in questions]


def test_options_that_refer_to_others_stay_in_place(model):
    options = DEPENDENT + INDEPENDENT
    questions = [kl.Question(f"{n}?", ["x", option, "y"], 0) for n, option in enumerate(options)]
    found = dict(zip(options, rotated(model, questions), strict=True))
    assert found == {option: option in INDEPENDENT for option in options}


def test_a_last_all_or_none_stays_in_place(model):
    questions = [kl.Question(f"{last}?", ["x", "y", last], 0) for last in ("All", "none.", "z")]
    assert rotated(model, questions) == [False, False, True]


def test_a_pin_keeps_the_questions_with_that_option_in_place(model, write, capsys):
    path = write("q,A,B,C,key\nWhy?,x,y,Ei mikään näistä.,A\nHow?,x,y,z,B\n")
    assert rotated(model, kl.load_questions(path)) == [True, True]
    assert rotated(model, kl.load_questions(path, pin=["ei mikään näistä"])) == [False, True]
    assert main(["questions", str(path), "--pin", "z", "--pin", "Ei mikään"]) == 1
    assert "No question has the option 'Ei mikään'" in capsys.readouterr().err
