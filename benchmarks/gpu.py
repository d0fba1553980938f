"""Test the CUDA path, and time it on random weights of Llama 3.1 8B's shape. It downloads nothing.

    python benchmarks/gpu.py

It needs about 24 GB. `--width 256 --layers 4 --limit 20 --no-tests` tries the script on a CPU.
"""

import copy
import os
import random
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import cyclopts
import speed
import torch
import transformers
from measuring import Row, hardware, print_table, ratio, timed
from transformer_lens.model_bridge import sources

import kappa_lens as kl
from kappa_lens.engine.batches import runner
from kappa_lens.engine.batches.sizes import sizes_for
from kappa_lens.engine.load import best_device
from kappa_lens.engine.model import Model

TESTS = Path(__file__).parent.parent / "tests"


def random_models(width: int, layers: int) -> speed.Models:
    """A Bridge and a plain model that share their weights, with the tests' tokenizer."""
    sys.path.append(str(TESTS))
    import tiny

    config = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=width,
        intermediate_size=7 * width // 2,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    with torch.device(best_device()):
        plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    twin = copy.deepcopy(plain, {id(weight): weight for weight in plain.parameters()})
    ours = sources.build_bridge_from_module(
        twin, "LlamaForCausalLM", hf_config=twin.config, tokenizer=tiny.tokenizer()
    )
    return speed.Models("random", ours, plain, sample_tokens=20_000)


def with_passages(count: int) -> list[kl.Question]:
    """The demo's questions, made about as long as BBQ's."""
    demo, rng = kl.load_questions("demo"), random.Random(0)
    words = [option for question in demo for option in question.options]
    return [
        kl.Question(
            " ".join([*rng.sample(words, rng.randint(10, 30)), q.text]), q.options, q.answer
        )
        for q in rng.choices(demo, k=count)
    ]


def tuning(models: speed.Models, questions: Sequence[kl.Question]) -> Iterator[Row]:
    """What the engine has chosen for this GPU, against other choices."""
    collect = partial(kl.collect, models.ours, questions, cache=False, progress=False)
    chosen, (_, usual) = sizes_for(Model(models.ours)), timed(collect)
    against = f"The chosen {chosen.first_pass}"
    for tokens in (chosen.first_pass // 4, chosen.first_pass // 2, 2 * chosen.first_pass):
        with patch.object(runner, "sizes_for", return_value=replace(chosen, first_pass=tokens)):
            yield f"{tokens} tokens a batch", against, ratio(usual, timed(collect)[1]), ""
    with patch("kappa_lens.engine.model.avoid_cudnn_attention"):
        first, again = (ratio(usual, timed(collect)[1]) for _ in range(2))
    yield "cuDNN attention allowed", "Without it", first, f"{again} once it has seen each shape"


def main(width: int = 4096, layers: int = 32, limit: int = 650, tests: bool = True) -> int:
    """Run the tests that need a GPU, and print the table in Markdown.

    Args:
        width: The model's.
        layers: The model's.
        limit: How many questions.
        tests: Run the tests first.
    """
    if tests and not torch.cuda.is_available():
        sys.exit("There is no CUDA device here.")
    command = [sys.executable, "-m", "pytest", "-q", TESTS / "engine/test_gpu.py", "-k", "real"]
    status = subprocess.call(command) if tests else 0
    warnings.simplefilter("ignore", kl.KappaLensWarning)
    models, questions = random_models(width, layers), with_passages(limit)
    kl.collect(models.ours, questions[:8], cache=False, progress=False)  # to warm up
    parts = (
        speed.collection(models, questions, "bfloat16"),
        tuning(models, questions),
        speed.study(models, questions),
        speed.default_study(models, questions),
    )
    print(f"{layers} random layers of width {width}; {hardware()}\n")
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"KAPPA_LENS_CACHE": cache, "KAPPA_LENS_NO_CACHE": "0"}
        print_table(row for part in parts for row in part)
    return status


if __name__ == "__main__":
    cyclopts.run(main)
