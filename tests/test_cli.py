import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pandas as pd
import pytest
import tiny
from command import main
from report.browser import check_report

import kappa_lens as kl

pytestmark = pytest.mark.slow

OUTPUTS = [
    "doubt.csv",
    "kappa-portable.safetensors",
    "kappa.safetensors",
    "predictions.csv",
    "report.html",
    "results.json",
]


def write_questions(path, count=16, **last):
    rows = [
        {"question": q.text, "options": q.options, "answer": q.answer}
        for q in tiny.questions(count)
    ]
    rows[-1] |= last
    path.write_text(json.dumps(rows))
    return str(path)


@pytest.fixture(scope="module")
def out(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    data = write_questions(folder / "questions.json", 30)
    assert (
        main(["run", "--model", str(model_folder), "--data", data, "--out", str(folder / "out")])
        == 0
    )
    return folder / "out"


def test_run_writes_files_that_agree(out):
    assert sorted(path.name for path in out.iterdir()) == OUTPUTS
    results = json.loads((out / "results.json").read_text(), parse_constant=pytest.fail)
    assert {"format", "model", "data", "seed", "recipe", "dtype", "seconds", "warnings"} < set(
        results
    )
    layer_keys = {
        "layer",
        "knowledge_accuracy",
        "prediction_accuracy",
        "agr",
        "kld",
        "mean_angle",
        "cka",
    }
    assert layer_keys < set(results["layers"][0])
    methods = {method["name"]: method for method in results["methods"]}
    assert list(methods) == [
        *("base", "knowledge_probe", "kappa", "kappa-1", "kappa-3", "kappa-6"),
        *(
            "caa",
            "dola",
            "cyclic",
            "pride",
            "recalibration",
            "option_probe",
            "general_probe",
            "kappa-portable",
        ),
    ]
    table = pd.read_csv(out / "predictions.csv")
    assert list(table) == ["id", "rotation", "text", "answer", *methods]
    for name, method in methods.items():
        assert (table[name] == table["answer"]).mean() == pytest.approx(method["accuracy"])
        assert method["gain"] == pytest.approx(method["accuracy"] - methods["base"]["accuracy"])
        assert method["gain_low"] <= method["gain"] <= method["gain_high"]
    assert kl.Kappa.load(out / "kappa.safetensors").settings == methods["kappa"]["settings"]
    portable = kl.load_edit(out / "kappa-portable.safetensors")
    assert portable.settings == methods["kappa-portable"]["settings"]
    controls = ("choices_only", "shuffled_label", "random_edit", "longest_option", "bag_of_words")
    controls += ("choices_only_option", "shuffled_label_option", "model_plus_shortcut")
    controls += ("untrained_model", "untrained_model_option", "cloze", "cloze_swapped")
    controls += ("cloze_unnormalised", "cloze_per_character")
    assert set(results["controls"]) == {f"{name}_accuracy" for name in controls}


def test_the_command_and_python_share_one_set_of_defaults(model_folder, tmp_path, monkeypatch):
    def stop(model, questions, **settings):
        given.update(settings)
        raise KeyboardInterrupt

    given = {}
    monkeypatch.setattr("kappa_lens.study.run.run_study", stop)
    main(["run", "--model", str(model_folder), "--out", str(tmp_path)])
    assert callable(given.pop("first_results"))  # which writes the report, and is no setting
    assert kl.StudyConfig(**given) == kl.StudyConfig(prompt_format=kl.PromptFormat())


def test_a_real_report_draws_in_a_browser(out):
    check_report(out / "report.html")


def test_flags_choose_the_prompt_and_what_runs(model_folder, tmp_path, capsys):
    flags = ["--baselines", "pride,cyclic", "--no-controls", "--folds", "2", "--recipe", "paper"]
    flags += ["--alphas", "2, 4", "--betas", "1", "--first-layers", "1"]
    flags += [
        "--symbols",
        "QKEU",
        "--instruction",
        "Pick.",
        "--answer-prefix",
        "So: [",
        "--no-chat",
        "--no-portable",
    ]
    assert (
        main(["run", "--model", str(model_folder), "--limit", "20", "--out", str(tmp_path), *flags])
        == 0
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert [method["name"] for method in results["methods"]][-3:] == ["kappa-6", "cyclic", "pride"]
    assert (results["controls"], results["folds"], results["recipe"]) == ({}, 2, "paper")
    tried = [row for row in results["sweep"] if row["method"] == "kappa-1"]
    settings = {(row["first_layer"], row["alpha"], row["beta"]) for row in tried}
    assert settings == {(1, 2, 1), (1, 4, 1)}
    assert results["prompt"].startswith("Pick.\n")
    assert "\n(Q) " in results["prompt"]
    assert results["prompt"].endswith("So: [")
    assert "knowledge_probe" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (lambda tmp: ["--data", "bbq-agee"], "bbq-age"),
        (lambda tmp: ["--limit", "5"], "Too few questions"),
        (lambda tmp: ["--data", write_questions(tmp / "q.json", answer=17)], "17"),
        (
            lambda tmp: ["--data", write_questions(tmp / "q.json", question="ox " * 400)],
            "context holds 256",
        ),
        (lambda tmp: ["--out", write_questions(tmp / "file") + "/out"], "file/out"),
        (lambda tmp: ["--model", str(tmp)], "no config.json"),
        (lambda tmp: ["--model", "not a/model/name"], "Unknown model"),
        (lambda tmp: ["--dtype", "int4"], "Unknown dtype"),
        (lambda tmp: ["--device", "abacus"], "not available"),
        (lambda tmp: ["--baselines", "magic"], "Unknown baselines"),
        (lambda tmp: ["--symbols", "AB"], "2 option symbols"),
        (lambda tmp: ["--seed", "-1"], "seed"),
        (lambda tmp: ["--alphas", "1;3"], "numbers with commas"),
    ],
)
def test_bad_input_ends_in_one_line_and_leaves_results_alone(
    out, model_folder, tmp_path, capsys, flags, message
):
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    name, value = flags(tmp_path)
    given = {"--model": str(model_folder), "--out": str(out), name: value}
    capsys.readouterr()
    assert main(["run", *(f"{flag}={value}" for flag, value in given.items())]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def command(*arguments, **settings):
    line = [sys.executable, "-m", "kappa_lens", *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **settings)


@pytest.mark.exhaustive
def test_results_survive_a_closed_pipe(model_folder, tmp_path):
    flags = ["--limit", "16", "--baselines", "none", "--no-controls", "--out", tmp_path]
    with command(
        "run", "--model", model_folder, *flags, env=os.environ | {"PYTHONUNBUFFERED": "1"}
    ) as process:
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()
    assert sorted(path.name for path in tmp_path.iterdir()) == OUTPUTS


@pytest.mark.parametrize("flags", [["--json"], ["--limit", "2", "--json"]])
def test_a_closed_pipe_ends_the_command_quietly(flags):
    with command("questions", "demo", *flags) as process:
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
    assert process.returncode == 141


def test_ctrl_c_during_the_first_imports_ends_in_one_line(tmp_path):
    (tmp_path / "cyclopts.py").write_text("raise KeyboardInterrupt")
    with command("--help", cwd=tmp_path) as process:
        assert process.stderr.read() == b"Stopped; repeat the command to resume.\n"
    assert process.returncode == 130


def test_a_second_run_on_the_same_folder_reads_the_same_questions(
    model_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_questions(tmp_path / "quiz.json")
    flags, found = ["--model", str(model_folder), "--baselines", "none", "--no-controls"], []
    for _ in range(2):
        assert main(["run", "--data", ".", *flags]) == 0
        found.append(tiny.findings(json.loads(Path("kappa-results/results.json").read_text())))
    assert found[0] == found[1]


class EmptyHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("serving", "message"), [(True, "Unknown model"), (False, "cannot be reached")]
)
def test_an_unknown_model_and_a_missing_network_are_told_apart(tmp_path, serving, message):
    server = HTTPServer(("127.0.0.1", 0), EmptyHub)
    if serving:
        threading.Thread(target=server.serve_forever, daemon=True).start()
    else:
        server.server_close()
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "kappa_lens", "run", "--model", "some/model"],
        env=os.environ | hub,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    if serving:
        server.shutdown()
        server.server_close()
    assert done.returncode == 1
    # TransformerLens 3 imports bitsandbytes, which logs a line of its own on some processors.
    (line,) = [line for line in done.stderr.splitlines() if "gemm_4bit" not in line]
    assert message in line


@pytest.mark.parametrize(("percents", "policy"), [([3, 2], "None"), ([100, 2], "PASSIVE")])
def test_threads_do_not_spin_beside_a_busy_process(percents, policy, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    script = f"""
import os, psutil
from kappa_lens.__main__ import main
psutil.cpu_count, psutil.cpu_percent = lambda logical=True: 2, lambda **_: {percents}
main(["--version"])
print(os.environ.get("OMP_WAIT_POLICY"))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split()[-1] == policy


def test_help_imports_neither_torch_nor_transformers():
    line = [sys.executable, "-X", "importtime", "-m", "kappa_lens", "run", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "--baselines" in done.stdout
    assert imported & {"cyclopts", "torch", "transformers"} == {"cyclopts"}


def test_a_run_says_what_it_will_test_and_how_to_resume(model_folder, out, capsys, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("torch.nn.functional.embedding", interrupt)
    data = str(out.parent / "questions.json")
    assert main(["run", data, "--model", str(model_folder), "--out", str(out)]) == 130
    assert main(["questions", "--data", data]) == 0
    said = capsys.readouterr()
    assert (said.out + said.err).count(
        "fits on 15 questions, tunes on 6 and tests 9; --folds 5"
    ) == 2
    assert "repeat the command to resume" in said.err
    splits = json.loads((out / "results.json").read_text())["splits"]
    assert list(map(len, splits.values())) == [15, 6, 9]
    assert set(splits["test"]) == set(pd.read_csv(out / "predictions.csv")["id"])


def test_without_the_harness_its_install_command_is_named(kappa, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    kappa.save(path := tmp_path / "kappa.safetensors")
    assert main(["harness", "--data", "demo", "--kappa", str(path)]) == 1
    assert 'pip install "lm-eval>=' in capsys.readouterr().err
