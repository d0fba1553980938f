"""Make the calls that test_hub.py lists, and print what they return as JSON."""

import json
import sys
import time
from contextlib import redirect_stderr
from io import StringIO
from unittest.mock import patch

import kappa_lens as kl
from kappa_lens.cli import main
from kappa_lens.engine import Model, checkpoint_digest, load_plain_model, model_fingerprint


def embeddings(name, revision=None):
    return kl.load_model(name, revision=revision, device="cpu").W_E.sum().item()


def model(name, revision):
    loaded = kl.load_model(name, revision=revision, device="cpu")
    activations = kl.collect(loaded, kl.load_questions("demo", limit=3), progress=False)
    return {
        "parts": _parts(loaded.original_model.config, loaded.W_E, loaded.tokenizer),
        "revision": activations.origin["revision"],
        "fingerprint": model_fingerprint(Model(loaded)),
    }


def plain_model(name, revision):
    loaded, tokenizer = load_plain_model(name, "float32", "cpu", False, revision)
    return _parts(loaded.config, loaded.get_input_embeddings().weight, tokenizer)


def _parts(config, embeddings, tokenizer):
    return [config.rms_norm_eps, embeddings.sum().item(), tokenizer.chat_template]


def digest(name, revision):
    return checkpoint_digest(name, revision)


def shared_edit(name, revision):
    """Fit an edit and put it on the hub. Return the warnings of three commands that use it."""
    loaded = kl.load_model(name, revision=revision, device="cpu")
    activations = kl.collect(loaded, kl.load_questions("demo", limit=12), progress=False)
    kl.fit_kappa(kl.fit_probes(activations, progress=False)).save("shared.safetensors")
    command = ["generate", "--kappa", "hf://some/files@step1/shared.safetensors", "--ask", "Why?"]
    said = []
    for flags in ([], ["--model", name], ["--revision", "main"]):
        with redirect_stderr(StringIO()) as errors:
            status = main([*command, "--max-new-tokens", "1", *flags])
        assert status == 0, errors.getvalue()
        said.append(errors.getvalue())
    return said


def edit(address):
    return repr(kl.load_edit(address))


def probes(address):
    return repr(kl.Probes.load(address))


def study(address):
    return repr(kl.Study.load(address))


def offline(address):
    with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        return edit(address)


if __name__ == "__main__":
    time.sleep = lambda seconds: None  # between tries
    outcomes = []
    for function, *arguments in json.loads(sys.argv[1]):
        try:
            outcomes.append(globals()[function](*arguments))
        except kl.KappaLensError as error:
            outcomes.append(str(error))
    print(json.dumps(outcomes))
