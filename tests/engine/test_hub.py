"""Models and saved files by name, against a hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
import tiny
import torch
from command import main

import kappa_lens as kl
from kappa_lens.engine import checkpoints, load

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
STORED = Path(__file__).parents[1] / "compatibility/stored/1.2.0"
EARLY_TEMPLATE = "{{ 'Early. ' }}" + tiny.CHAT_TEMPLATE
GATED = {"X-Error-Code": "GatedRepo"}
REFUSALS = {
    "some/forbidden": "is gated",
    "some/gated": "is gated",
    "some/gated-weights": "is gated",
    "some/forbidden-weights": "is gated",
    "some/down": "answered 503; try again later",
    "some/down-weights": "answered 503; try again later",
    "some/private": "Unknown model",
    "some/empty-weights": "Could not load the model",
}
FILE_REFUSALS = {
    "hf://some/private/config.json": "has no repository some/private that you can read",
    "hf://some/gated/config.json": "is gated",
    "hf://some/files/other.safetensors": "There is no file hf://some/files/other.safetensors",
    "hf://some/files@step2/kappa.safetensors": "some/files has no revision 'step2'",
    "hf://some/files/probes.safetensors": "files/probes.safetensors holds a saved probes",
    "hf://some/files": "write hf://USER/REPO/FILE",
    "hf://kappa.safetensors": "write hf://USER/REPO/FILE",
}
# What hub_client.py is asked for, in this order: one of its functions, and the arguments.
CALLS = [
    *(("embeddings", name) for name in ["some/busy", "gpt2-small", *REFUSALS]),
    *(("model", "some/model", revision) for revision in ("step1", None, "step2")),
    *(("digest", "some/model", revision) for revision in ("step1", None)),
    ("plain_model", "some/model", "step1"),
    ("embeddings", "some/adapter", "step1"),
    ("shared_edit", "some/model", "step1"),
    ("edit", "hf://some/files/portable.safetensors"),
    ("edit", "hf://some/files/kappa-3.safetensors"),
    ("edit", "hf://some/files@step1/in/a/folder.safetensors"),
    ("probes", "hf://some/files/probes.safetensors"),
    ("study", "hf://some/files/study.safetensors"),
    *(("edit", address) for address in FILE_REFUSALS),
    ("offline", "hf://some/files/portable.safetensors"),
    ("offline", "hf://some/files/kappa-mlp.safetensors"),
]


class Hub(BaseHTTPRequestHandler):
    """Serves one tiny model under nearly any name. The name says how the hub misbehaves."""

    def failure(self, repository, folder, file):
        """Return the status and headers with which this request fails, if it does."""
        trouble = repository.rpartition("/")[2]
        if trouble.endswith("-weights") and file.startswith(("model.", "pytorch_model.")):
            trouble = trouble.removesuffix("-weights")
        if trouble == "busy" and file not in self.server.failed_once:
            self.server.failed_once.add(file)
            return 503, {}
        if folder is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}
        if trouble == "empty" or not (folder / file).is_file():
            return 404, {"X-Error-Code": "EntryNotFound"}
        failures = {
            "forbidden": (403, {}),
            "gated": (401, GATED),
            "private": (401, {}),
            "down": (503, {}),
        }
        return failures.get(trouble)

    def answer(self):
        if self.path.startswith("/api/"):
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, file = unquote(rest).partition("/")
        branches = self.server.repositories.get(repository, self.server.repositories["/some/model"])
        by_commit = {commit_of(name): folder for name, folder in branches.items()}
        commit = revision if revision in by_commit else commit_of(revision)
        found = {"X-Repo-Commit": commit}
        if failure := self.failure(repository, by_commit.get(commit), file):
            return failure[0], found | failure[1], b""
        content = (by_commit[commit] / file).read_bytes()
        return 200, found | {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content

    def do_HEAD(self):
        status, headers, content = self.answer()
        self.send_response(status)
        headers = headers | {"Content-Length": len(content)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def commit_of(branch):
    return hashlib.sha1(branch.encode()).hexdigest()


def embeddings_of(model):
    return model.get_input_embeddings().weight.sum().item()


@pytest.fixture(scope="module")
def repositories(model_folder, tmp_path_factory):
    """Each one's folders by branch. At step1, the config, weights and tokenizer all differ."""
    from peft import LoraConfig, get_peft_model

    early, adapter, files = map(tmp_path_factory.mktemp, ("early", "adapter", "files"))
    tiny.hugging_face(seed=1, rms_norm_eps=0.01).save_pretrained(early)
    tiny.tokenizer(EARLY_TEMPLATE).save_pretrained(early)
    config = LoraConfig(target_modules=["q_proj"])
    get_peft_model(tiny.hugging_face(), config).save_pretrained(adapter)
    config.base_model_name_or_path, config.revision = "some/model", "step1"
    config.save_pretrained(adapter)
    kl.load_edit(STORED / "kappa-mlp.safetensors").save(files / "in/a/folder.safetensors")
    return {
        "/some/model": {"main": model_folder, "step1": early},
        "/some/adapter": {"step1": adapter},
        "/some/files": {"main": STORED, "step1": files},
    }


@pytest.fixture(scope="module")
def hub(repositories):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories, server.failed_once = repositories, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def outcomes(hub, repositories, tmp_path_factory):
    """What each of `CALLS` returns, or its error.

    They run in a process of its own, since the client reads the hub's address when it is imported.
    """
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path_factory.mktemp("hub")),
        "HF_HUB_OFFLINE": "0",
        "DISABLE_SAFETENSORS_CONVERSION": "1",
    }
    command = [sys.executable, Path(__file__).with_name("hub_client.py"), json.dumps(CALLS)]
    uploads = repositories["/some/files"]["step1"]
    done = subprocess.run(
        command, env=os.environ | settings, cwd=uploads, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return dict(zip(CALLS, json.loads(done.stdout.splitlines()[-1]), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["some/busy", "gpt2-small"])
def test_a_model_loads_by_its_alias_and_through_a_503_for_each_file(name, outcomes, hub):
    assert outcomes["embeddings", name] == embeddings_of(tiny.hugging_face())
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= hub.failed_once


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_is_reported_for_what_it_is(name, outcomes):
    assert REFUSALS[name] in outcomes["embeddings", name]


@pytest.mark.slow
def test_the_config_the_weights_and_the_tokenizer_come_from_the_revision(outcomes):
    early = [0.01, embeddings_of(tiny.hugging_face(seed=1)), EARLY_TEMPLATE]
    assert outcomes["model", "some/model", "step1"]["parts"] == early
    assert outcomes["plain_model", "some/model", "step1"] == early
    latest = [1e-6, embeddings_of(tiny.hugging_face()), tiny.CHAT_TEMPLATE]
    assert outcomes["model", "some/model", None]["parts"] == latest


@pytest.mark.slow
def test_two_revisions_are_recorded_and_share_no_cache(outcomes):
    early, latest = (outcomes["model", "some/model", revision] for revision in ("step1", None))
    assert (early["revision"], latest["revision"]) == ("step1", None)
    assert early["fingerprint"] != latest["fingerprint"]
    digests = {outcomes["digest", "some/model", revision] for revision in ("step1", None)}
    assert len(digests - {""}) == 2


@pytest.mark.slow
def test_an_unknown_revision_is_named(outcomes):
    assert "some/model has no revision 'step2'" in outcomes["model", "some/model", "step2"]


@pytest.mark.slow
def test_an_adapter_has_its_own_revision_and_names_that_of_its_base(outcomes):
    expected = embeddings_of(tiny.hugging_face(seed=1))
    assert outcomes["embeddings", "some/adapter", "step1"] == expected


@pytest.mark.slow
def test_a_command_loads_the_revision_of_an_edit_on_the_hub_unless_given_another(outcomes):
    own, named, other = outcomes["shared_edit", "some/model", "step1"]
    assert "fitted on" not in own + named
    assert "fitted on some/model (revision step1) with other weights" in other


@pytest.mark.slow
def test_saved_files_open_from_the_hub(outcomes):
    names = {
        "hf://some/files/portable.safetensors": "portable",
        "hf://some/files/kappa-3.safetensors": "kappa-3",
        "hf://some/files@step1/in/a/folder.safetensors": "kappa-mlp",
    }
    for address, name in names.items():
        assert outcomes["edit", address] == repr(kl.load_edit(STORED / f"{name}.safetensors"))
    study = kl.Study.load(STORED / "study.safetensors")
    assert outcomes["probes", "hf://some/files/probes.safetensors"] == repr(study.probes)
    assert outcomes["study", "hf://some/files/study.safetensors"] == repr(study)


@pytest.mark.slow
@pytest.mark.parametrize("address", FILE_REFUSALS)
def test_a_file_that_the_hub_does_not_give_is_explained(address, outcomes):
    assert FILE_REFUSALS[address] in outcomes["edit", address]


@pytest.mark.slow
def test_without_a_network_only_downloaded_files_open(outcomes):
    address = "hf://some/files/portable.safetensors"
    assert outcomes["offline", address] == outcomes["edit", address]
    assert "is not downloaded" in outcomes["offline", "hf://some/files/kappa-mlp.safetensors"]


def test_nothing_is_saved_to_an_address_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kl.KappaLensError, match="save to a local file"):
        kl.load_edit(STORED / "kappa.safetensors").save("hf://some/files/kappa.safetensors")


@pytest.mark.parametrize("revision", [1000, ""])
def test_a_revision_is_a_name(revision, model_folder):
    with pytest.raises(kl.KappaLensError, match="give the name of a branch"):
        kl.load_model(model_folder, revision=revision)


@pytest.mark.parametrize("command", ["run", "reproduce", "generate", "harness"])
def test_every_command_takes_a_revision_and_refuses_it_for_a_folder(
    command, model_folder, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kappa_lens.analysis.harness.require_harness", lambda edit: None)
    flags = ["--model", str(model_folder), "--revision", "step1", "--data", "demo", "--limit", "30"]
    if command in ("generate", "harness"):
        flags += ["--kappa", str(STORED / "kappa-3.safetensors")]
    assert main([command, *flags]) == 1
    assert "only a model on the hub has revisions" in capsys.readouterr().err


def test_an_alias_stands_for_its_model_unless_a_folder_has_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert checkpoints.full_name("gpt2-small").rpartition("/")[2] == "gpt2"
    (tmp_path / "gpt2-small").mkdir()
    assert checkpoints.full_name("gpt2-small") == "./gpt2-small"


def test_apples_gpu_is_not_chosen_unasked(monkeypatch):
    monkeypatch.delenv("TRANSFORMERLENS_ALLOW_MPS", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in ("is_available", "is_built"):
        monkeypatch.setattr(torch.backends.mps, name, lambda: True)
    assert load.best_device() == "cpu"


@pytest.mark.slow
@pytest.mark.skipif(tiny.HAS_HOOKED_TRANSFORMER, reason="needs TransformerLens 4")
def test_transformer_lenss_own_toy_models_load_and_work(monkeypatch):
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge.sources.native import boot

    shape = {"d_model": 32, "d_head": 8, "n_heads": 4, "n_layers": 2, "n_ctx": tiny.CONTEXT}
    config = TransformerBridgeConfig(**shape, d_vocab=tiny.VOCABULARY, act_fn="gelu")
    toy = boot(config, tokenizer=tiny.tokenizer(None), device="cpu")
    source = sys.modules["transformer_lens.model_bridge.sources.transformers.source"]
    monkeypatch.setattr(source, "_boot_tl_legacy", lambda *_, **__: toy)
    monkeypatch.setattr(checkpoints, "_config_name", lambda name: "config.json")
    model = kl.load_model("gelu-1l")
    assert model is toy
    with pytest.raises(kl.KappaLensError, match="cannot be quantised"):
        kl.load_model("gelu-1l", dtype="8bit")
    with pytest.raises(kl.KappaLensError, match="loads no revisions"):
        kl.load_model("gelu-1l", revision="step1")

    study = kl.run_study(model, tiny.questions(12), controls=False, progress=False)
    edit, prompts = study.edits["kappa-1"], study.activations.split("test").prompts
    for prompt, scored in zip(prompts, study.predictions["kappa-1_probabilities"], strict=True):
        found = tiny.option_logits(model, prompt, edit).softmax(-1)
        torch.testing.assert_close(found, torch.tensor(scored)[prompt.order], atol=1e-3, rtol=0)
    reply = kl.trace_reply(model, study.probes, prompts[0].question, max_new_tokens=3)["reply"][0]
    tokens = list(prompts[0].tokens)
    for _ in range(3):
        tokens.append(int(tiny.last_logits(model, tokens).argmax()))
    assert reply == model.tokenizer.decode(tokens[-3:])
