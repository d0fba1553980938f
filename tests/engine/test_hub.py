"""Models by name, against a hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
import torch

import kappa_lens as kl
from kappa_lens.engine import checkpoints, load

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
# In a process of its own, since the client reads the hub's address when it is imported.
LOAD = """
import json, sys, time
import kappa_lens as kl
time.sleep = lambda seconds: None  # between tries
outcomes = {}
for name in sys.argv[1:]:
    try:
        outcomes[name] = kl.load_model(name, device="cpu").W_E.sum().item()
    except kl.KappaLensError as error:
        outcomes[name] = str(error)
print(json.dumps(outcomes))
"""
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


class Hub(BaseHTTPRequestHandler):
    """Serves one tiny model under any name. The name says how the hub misbehaves."""

    def failure(self, repository, file):
        """Return the status and headers with which this request fails, if it does."""
        trouble = repository.rpartition("/")[2]
        if trouble.endswith("-weights") and file.startswith(("model.", "pytorch_model.")):
            trouble = trouble.removesuffix("-weights")
        if trouble == "busy" and file not in self.server.failed_once:
            self.server.failed_once.add(file)
            return 503, {}
        if trouble == "empty" or not (self.server.folder / file).is_file():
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
        file = rest.partition("/")[2]
        if failure := self.failure(repository, file):
            return *failure, b""
        content = (self.server.folder / file).read_bytes()
        return 200, {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content

    def do_HEAD(self):
        status, headers, content = self.answer()
        self.send_response(status)
        headers = headers | {"X-Repo-Commit": "a" * 40, "Content-Length": len(content)}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub(model_folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.failed_once = model_folder, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def outcomes(hub, tmp_path_factory):
    """For each name, the sum of the loaded model's embeddings, or the error."""
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path_factory.mktemp("hub")),
        "HF_HUB_OFFLINE": "0",
        "DISABLE_SAFETENSORS_CONVERSION": "1",
    }
    command = [sys.executable, "-c", LOAD, "some/busy", "gpt2-small", *REFUSALS]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["some/busy", "gpt2-small"])
def test_a_model_loads_by_its_alias_and_through_a_503_for_each_file(
    name, outcomes, hub, model_folder
):
    assert outcomes[name] == kl.load_model(model_folder, device="cpu").W_E.sum().item()
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= hub.failed_once


@pytest.mark.slow
@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_is_reported_for_what_it_is(name, outcomes):
    assert REFUSALS[name] in outcomes[name]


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
