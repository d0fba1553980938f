"""Real processes: launched together, killed, and sharing one cache."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny
from command import main

pytestmark = [
    pytest.mark.slow,
    pytest.mark.exhaustive,
    pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning"),
    pytest.mark.skipif(tiny.HAS_HOOKED_TRANSFORMER, reason="slow, and alike in both generations"),
]

# The command, with a shard for every batch. It counts its batches, and may die as it writes.
SCRIPT = """
import os, pathlib, signal, sys
import tiny
from kappa_lens.cli import main
from kappa_lens.engine.batches.batch import Batch
from kappa_lens.utils.disk import shards

log, fatal_shard, *arguments = sys.argv[1:]
shards._SHARD_SECONDS, written, rename, run = 0, [], pathlib.Path.replace, Batch.run

def rename_or_die(draft, path):
    written.append(path)
    if len(written) == int(fatal_shard):
        os.truncate(draft, 200)
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(draft, path)

def counted(batch, *arguments):
    with open(log, "a") as file:
        print(os.environ.get("RANK", 0), file=file)
    return run(batch, *arguments)

pathlib.Path.replace, Batch.run = rename_or_die, counted
with tiny.small_general_set():  # as in the tests' own process
    sys.exit(main(arguments))
"""


@pytest.fixture(scope="module")
def flags(model_folder):
    return ["run", "--model", str(model_folder), "--limit", "60"]


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    assert main([*flags, "--out", str(out), "--no-cache"]) == 0
    return out


@pytest.fixture
def start(flags, tmp_path, cache_folder, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(tiny.__file__).parent), prepend=os.pathsep)
    (script := tmp_path / "script.py").write_text(SCRIPT)

    def launch(name, launcher=(), fatal_shard=0):
        rest = [script, tmp_path / f"{name}.log", fatal_shard, *flags, "--out", tmp_path / name]
        command = [sys.executable, *launcher, *map(str, rest)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    return launch


def assert_same(out: Path, expected: Path):
    found, wanted = (
        json.loads((folder / "results.json").read_text()) for folder in (out, expected)
    )
    assert tiny.findings(found) == tiny.findings(wanted)
    assert pd.read_csv(out / "predictions.csv").equals(pd.read_csv(expected / "predictions.csv"))


def test_two_launched_processes_share_the_work_and_agree_with_one(start, alone, tmp_path):
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    process = start("two", [*launcher, "--main_process_port", "0"])
    printed, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    assert printed.count("Report:") == 1
    assert_same(tmp_path / "two", alone)
    ranks = (tmp_path / "two.log").read_text().split()
    assert min(map(ranks.count, "01")) > len(ranks) / 3


def test_a_killed_run_resumes_beside_another_in_the_same_cache(
    start, alone, flags, tmp_path, cache_folder, ran
):
    killed = start("killed", fatal_shard=8)
    killed.communicate(timeout=300)
    assert killed.returncode == -signal.SIGKILL
    assert len(list(cache_folder.rglob("*.safetensors"))) == 7
    rivals = {name: start(name) for name in ("left", "right")}
    for name, process in rivals.items():
        process.communicate(timeout=300)
        assert process.returncode == 0
        assert_same(tmp_path / name, alone)
    ran.clear()
    assert main([*flags, "--out", str(tmp_path / "again")]) == 0
    assert_same(tmp_path / "again", alone)
    assert not ran
