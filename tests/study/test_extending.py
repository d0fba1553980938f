"""A baseline, a probe or a control that is added in one file reaches the results and the page."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kappa_lens as kl
from kappa_lens.study.controls.run import CONTROL_INFOS
from kappa_lens.study.methods import FIRST_METHODS, FURTHER_METHODS

ADDITIONS = {
    "edits/baselines.py": """
def _contrary(training, engine):
    return [Rescoring(lambda rows: -rows.option_logits)]

BASELINES.append(Baseline("contrary", "the contrary", "picks the least likely", _contrary))
""",
    "probing/kinds.py": """
class LensProbe(Probe):
    name, title, about, control_suffix = "lens", "the lens", "reads the first features", "_lens"

    @staticmethod
    def fit_weights(train, validation):
        return None

    @staticmethod
    def read_layer(weights, rows, layer):
        return masked(rows.layer(layer)[:, : rows.option_logits.shape[1]], rows.n_options)

PROBES.append(LensProbe)
""",
    "study/controls/wording.py": """
class ShortestOption(LongestOption):
    name, title, about = "shortest_option", "picking the shortest option", "Needs nothing."

    def scorer(self, fold):
        longest = super().scorer(fold)
        return lambda rows: -longest(rows).abs()

CONTROLS.append(ShortestOption)
""",
}
STUDY = """
import sys, tiny, kappa_lens as kl
study = kl.run_study(
    kl.load_model(sys.argv[1]), tiny.questions(24), alphas=[3], portable=False, progress=False
)
study.write_report("out")
print(study.methods["name"].tolist(), list(study.controls), study.to_latex())
"""


@pytest.mark.slow
def test_each_takes_one_file(model_folder, tmp_path):
    package = shutil.copytree(kl.__path__[0], tmp_path / "kappa_lens")
    shutil.copy(Path(__file__).parent.parent / "tiny.py", tmp_path)
    for name, addition in ADDITIONS.items():
        with (package / name).open("a", encoding="utf-8") as file:
            file.write(addition)
    command = [sys.executable, "-c", STUDY, str(model_folder)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name in ("'contrary'", "'lens'", "choices_only_lens_acc", "shortest_option_acc"):
        assert name in done.stdout
    assert "Contrary &" in done.stdout
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    for text in ("picks the least likely", "Lens on an untrained model", "Picking the shortest"):
        assert text in page


def test_no_two_methods_or_controls_share_a_name():
    names = [info.name for info in (*FIRST_METHODS, *FURTHER_METHODS, *CONTROL_INFOS)]
    assert len(set(names)) == len(names)
