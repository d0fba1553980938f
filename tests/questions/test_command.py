"""`kappa-lens questions`."""

import json
import subprocess
import sys

from command import main

QUIZ = (
    "Frage,A,B,C,answer\n"
    "Who \x1b[2Jbarks at the postman every morning?,cat,dog,all of the above,2\n"
    "Who swims?,eel,owl,ant,1\n"
)
FLAGS = ["--column", "question=Frage", "--answers-are", "from-1"]


def test_the_summary_shows_what_was_understood(write, capsys):
    assert main(["questions", str(write(QUIZ)), *FLAGS]) == 0
    shown = capsys.readouterr().out
    for part in ("2 questions", "options: A, B, C", "count from 1", "B: dog", "refer to other"):
        assert part in shown
    assert "\x1b" not in shown


def test_json_goes_to_stdout_and_skipped_rows_to_stderr(write, capsys):
    path = str(write(QUIZ + "Who flies?,owl,ant,eel,9\n"))
    assert main(["questions", path, "--json", *FLAGS]) == 1
    assert capsys.readouterr().err.count("\n") == 1
    assert main(["questions", path, "--json", "--skip-invalid", *FLAGS]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)[1:] == [
        {"text": "Who swims?", "options": ["eel", "owl", "ant"], "answer": 0}
    ]
    assert "row 4" in err


def test_reading_a_file_imports_nothing_heavy(write):
    script = (
        "import sys; from kappa_lens.__main__ import main; assert main(sys.argv[1:]) == 0; "
        "assert not {'torch', 'transformers', 'datasets', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, "questions", write(QUIZ), *FLAGS], check=True)
