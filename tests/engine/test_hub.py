"""Models by name, against a hub on this machine."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import tiny
import torch

import kappa_lens as kl
from kappa_lens.engine import checkpoints, load

pytestmark = pytest.mark.filterwarnings("ignore::kappa_lens.KappaLensWarning")
CHECK = """
from kappa_lens.engine.checkpoints import Checkpoint
for name in ("some/gated", "some/busy"):
    try:
        print(Checkpoint.named(name, None, None).base)
    except ValueError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    failures_left = 1

    def do_HEAD(self):
        status = 403 if "gated" in self.path else 200
        if "busy" in self.path and Hub.failures_left:
            status, Hub.failures_left = 503, 0
        self.send_response(status)
        for name, value in {"X-Repo-Commit": "a" * 40, "ETag": '"b"', "Content-Length": 2}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_403_means_gated_and_a_503_is_tried_again(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-c", CHECK]
        done = subprocess.run(command, env=os.environ | hub, capture_output=True, text=True)
        server.shutdown()
    gated, busy = done.stdout.splitlines()
    assert "is gated" in gated
    assert (busy, Hub.failures_left) == ("some/busy", 0)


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
    monkeypatch.setattr(checkpoints, "_kind_of_config", lambda name: "config.json")
    model = kl.load_model("gelu-1l")
    assert model is toy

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
