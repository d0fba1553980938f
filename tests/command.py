"""The installed `kappa-lens` command, as a function from its arguments to its exit status."""

import json
from importlib.metadata import distribution

main = distribution("kappa-lens").entry_points["kappa-lens"].load()


def write_questions(path, questions):
    rows = [
        {"question": q.text, "options": q.options, "answer": q.options[q.answer]}
        | {name: getattr(q, name) for name in ("group", "split") if getattr(q, name)}
        for q in questions
    ]
    path.write_text(json.dumps(rows))
    return str(path)
