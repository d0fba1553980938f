import os
import shutil
import subprocess
from dataclasses import replace

import pytest
from report.made_up_results import results

import kappa_lens as kl

NAMES = ["[a]_b & 100% #1 {x} $y$", r"*\input{/etc/passwd} ~^ <|> --- !` é α 果"]


@pytest.fixture
def hostile(study):
    made = results(name=NAMES[0]) | {"data": NAMES[1]}
    made["methods"][2]["settings"] = {}
    made["methods"].append({"name": NAMES[1], "accuracy": float("nan"), "agr": None})
    return replace(study, results=made)


def test_the_table_has_each_methods_interval_and_the_controls(study):
    table, row = study.to_latex(label="tab:x"), study.methods.set_index("name").loc["kappa-3"]
    gain, low, high = (f"{100 * row[key]:+z.1f}" for key in ("gain", "gain_low", "gain_high"))
    assert f"KAPPA, 3 layers & {100 * row['accuracy']:.1f} & ${gain}$ & $[{low}, {high}]$" in table
    assert f"Cloze scoring & {100 * study.controls['cloze_accuracy']:.1f}" in table
    assert r"\label{tab:x}" in table
    chosen = study.to_latex(methods=["kappa", "base"], caption=r"\emph{Mine}")
    assert chosen.index("KAPPA &") < chosen.index("Unedited model &")
    assert r"\caption{\emph{Mine}}" in chosen
    assert "Cloze" not in chosen
    with pytest.raises(kl.KappaLensError, match="no method 'kapa'; use base"):
        study.to_latex(methods=["kapa"])


def test_users_text_is_no_command(hostile):
    table = hostile.to_latex()
    assert table.isascii()
    assert r"{[}a]\_b \& 100\% \#1 \{x\} \$y\$ &" in table
    assert r"\input" not in table


def test_an_edit_that_was_not_made_has_no_numbers(hostile):
    assert r"KAPPA & \multicolumn{4}{c}{no edit}" in hostile.to_latex()


def test_it_compiles_and_fits_a_column(study, hostile, tmp_path):
    if not shutil.which("pdflatex"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("pdflatex is not on PATH")
    preamble = r"\documentclass{article}\usepackage{booktabs}\setlength{\textwidth}{3.25in}"
    for given in (hostile, study):
        document = rf"{preamble}\begin{{document}}{given.to_latex()}\end{{document}}"
        (tmp_path / "paper.tex").write_text(document)
        command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout
