"""Print the speed table: each part of a study against the usual way, in one run.

    pip install --no-deps steering-vectors
    python benchmarks/speed.py

Our side is timed whole. The usual way is timed on a sample of prompts or layers, and scaled.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cyclopts
import torch
import usual
from measuring import hardware, timed
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import kappa_lens as kl
from kappa_lens._baselines import caa as fit_caa
from kappa_lens._baselines import caa_layers
from kappa_lens._engine import generation, kernels, runner
from kappa_lens._engine.engine import Engine
from kappa_lens._engine.model import Model
from kappa_lens._probes import fit_layers
from kappa_lens._study.bench import Bench
from kappa_lens._study.plan import Plan

Row = tuple[str, str, str, str, str]
HEADER = ("Work", "Against", "Target", "Measured", "Notes")
GRID = {"alphas": [1, 2, 5, 10, 20, 30], "betas": [0, 2, 4, 6]}
SPLITS = ("train", "validation", "test")
SETTINGS = 3 * 6 * 4


@dataclass
class Models:
    name: str
    ours: Any
    plain: Any
    sample_tokens: int

    def sample(self, prompts: Sequence[kl.Prompt]) -> list[int]:
        """Rows of middling length, which need as little padding as a large set's batches do."""
        by_length = sorted(range(len(prompts)), key=lambda row: len(prompts[row].tokens))
        count = max(1, self.sample_tokens * len(prompts) // tokens(prompts))
        return by_length[max(len(prompts) - count, 0) // 2 :][:count]


def tokens(prompts: Sequence[kl.Prompt]) -> int:
    return sum(len(prompt.tokens) for prompt in prompts)


def agreement(ours: Tensor, theirs: Tensor) -> str:
    return f"logits agree to {(ours[ours.isfinite()] - theirs).abs().max():.0e}"


def ratio(theirs: float, ours: float) -> str:
    return f"{theirs / ours:.{1 if theirs < 100 * ours else 0}f}×"


def collection(models: Models, data: str, limit: int) -> Iterator[Row]:
    questions = kl.load_questions(data, limit=limit)
    rows, seconds = timed(lambda: kl.collect(models.ours, questions, cache=False, progress=False))
    chosen = models.sample(rows.prompts)
    prompts = [rows.prompts[row] for row in chosen]
    scale = tokens(rows.prompts) / tokens(prompts)
    work = f"Collection, `{data}`"

    logits, single = timed(lambda: usual.one_at_a_time(models.plain, prompts))
    saved = f"packing saves {1 - packed_tokens(rows.prompts) / tokens(rows.prompts):.0%} of tokens"
    notes = f"{limit} questions in {seconds:.0f} s; {saved}"
    yield work, "Hugging Face, one at a time", "2.5×", ratio(scale * single, seconds), notes
    batches = [timed(lambda m=m: usual.batched(m, prompts)) for m in (models.plain, models.ours)]
    notes = agreement(
        rows.option_logits[chosen].repeat(3, 1), torch.cat([logits, *(z for z, _ in batches)])
    )
    fastest = min(seconds for _, seconds in batches)
    yield work, "The faster batched way", "1.8×", ratio(scale * fastest, seconds), notes
    if data == "bbq-age":
        rate, best = useful_flops(models, rows.prompts) / seconds, best_flops(models)
        notes = f"{rate / 1e9:.0f} of {best / 1e9:.0f} GFLOP/s; "
        notes += f"the model's products alone sustain {sustained_flops(models) / 1e9:.0f}"
        yield (
            f"{work}, useful FLOP/s",
            "The best matrix product",
            "80%",
            f"{rate / best:.0%}",
            notes,
        )


def packed_positions(prompts: Sequence[kl.Prompt]) -> list[int]:
    """The position of each token that packing computes."""
    shared = len(os.path.commonprefix([prompt.tokens for prompt in prompts]))  # noqa: RUF071
    nodes = {
        (prompt.question.id, prompt.tokens[:end])
        for prompt in prompts
        for end in range(shared + 1, len(prompt.tokens) + 1)
    }
    return [*range(1, shared + 1), *(len(prefix) for _, prefix in nodes)]


def packed_tokens(prompts: Sequence[kl.Prompt]) -> int:
    return len(packed_positions(prompts))


def block_weights(models: Models) -> list[Tensor]:
    return [w.detach() for w in models.plain.model.layers[0].parameters() if w.ndim == 2]


def useful_flops(models: Models, prompts: Sequence[kl.Prompt]) -> float:
    """Without padding, masked attention scores or the check against a plain pass."""
    config, positions = models.plain.config, packed_positions(prompts)
    block = len(positions) * sum(weight.numel() for weight in block_weights(models))
    block += 2 * config.hidden_size * sum(positions)
    unembedding = len(prompts) * config.hidden_size * config.vocab_size
    return 2.0 * (config.num_hidden_layers * block + unembedding)


@torch.no_grad()
def best_flops(models: Models) -> float:
    """Each of a block's products at its fastest: the best kernel, and the best of many tries."""
    rows, seconds = runner._TOKENS_A_BATCH[models.plain.device.type], 0.0
    has_onednn = models.plain.device.type == "cpu" and torch.backends.mkldnn.is_available()
    products = [torch.nn.functional.linear, *[kernels._onednn_linear] * has_onednn]
    for weight in block_weights(models):
        inputs = torch.randn(rows, weight.shape[1]).to(weight)
        seconds += min(timed(lambda f=f, x=inputs, w=weight: f(x, w))[1] for f in products * 15)
    return 2 * rows * sum(weight.numel() for weight in block_weights(models)) / seconds


@torch.no_grad()
def sustained_flops(models: Models) -> float:
    """Every block's products in turn, as in a pass, where no weight is in the processor's cache."""
    rows = runner._TOKENS_A_BATCH[models.plain.device.type]
    weights = [w for w in models.plain.model.layers.parameters() if w.ndim == 2] * 3
    inputs = {w.shape[1]: torch.randn(rows, w.shape[1]).to(w) for w in block_weights(models)}
    with kernels.fast_linear_layers():
        products = (torch.nn.functional.linear(inputs[w.shape[1]], w).shape for w in weights)
        _, seconds = timed(lambda: list(products))
    return 2 * rows * sum(weight.numel() for weight in weights) / seconds


def study(models: Models, limit: int) -> Iterator[Row]:
    questions = kl.load_questions("bbq-age", limit=limit)
    settings = GRID | {"first_layers": [2 * models.ours.cfg.n_layers // 3], "progress": False}
    settings |= {"baselines": (), "controls": False, "portable": False}
    found, seconds = timed(lambda: kl.run_study(models.ours, questions, **settings))
    train, validation, test = map(found.activations.split, ("train", "validation", "test"))

    (_, losses, _), fitting = timed(lambda: fit_layers(train, validation, ["knowledge"]))
    layers = list(range(train.n_layers // 8, train.n_layers, max(1, train.n_layers // 4)))
    theirs, slow = timed(lambda: [usual.probe_loss(train, validation, n) for n in layers])
    slow *= train.n_layers / len(layers)
    notes = f"validation loss {losses[layers].mean():.4f} against {sum(theirs) / len(theirs):.4f}"
    yield "Probes", "scikit-learn", "5×", ratio(slow, fitting), f"{fitting:.1f} s; {notes}"

    chosen, edit = models.sample(test.prompts), found.edits["kappa-3"]
    prompts = [test.prompts[row] for row in chosen]
    logits, hooked = timed(lambda: usual.one_at_a_time(models.plain, prompts, edit))
    hooked, single = (
        total / tokens(prompts)
        for total in (hooked, timed(lambda: usual.one_at_a_time(models.plain, prompts))[1])
    )
    ours = [found.predictions["kappa-3_probabilities"][row] for row in chosen]
    shown = torch.tensor([[row[i] for i in p.order] for row, p in zip(ours, prompts, strict=True)])
    error = (shown - logits.view(shown.shape).softmax(-1)).abs().max()
    each = found.results["timings"]["sweep"] / SETTINGS
    notes = f"{each:.1f} s a setting; probabilities agree to {error:.0e}"
    full_pass = hooked * tokens(validation.prompts)
    yield "A setting of the sweep", "A hooked full pass", "50×", ratio(full_pass, each), notes

    # Two probes a layer, the sweep on validation, and three edits on test.
    usually = single * tokens(found.activations.prompts) + 2 * slow
    usually += SETTINGS * full_pass + 3 * hooked * tokens(test.prompts)
    notes = f"{limit} questions in {seconds:.0f} s, against {usually / 3600:.1f} hours"
    yield "The whole study", "The usual way", "20×", ratio(usually, seconds), notes

    with patch.object(Model, "run", autospec=True, side_effect=Model.run) as run:
        _, again = timed(lambda: kl.run_study(models.ours, questions, **settings))
    yield "A second run", "The first", "no collection", f"{run.call_count} passes", f"{again:.0f} s"
    yield generating(models, edit, test.prompts)


def generating(models: Models, edit: kl.Edit, prompts: Sequence[kl.Prompt]) -> Row:
    model, openings = Model(models.ours), [prompt.tokens[-8:] for prompt in prompts[:8]]

    def seconds(hooks: Any) -> float:
        return timed(lambda: generation.continue_greedily(model, openings, 12, hooks))[1]

    with patch.object(generation, "end_tokens", return_value=set()):  # so both write as much
        rounds = [
            (seconds(lambda _: []), seconds(lambda at: edit.hooks(start=at))) for _ in range(5)
        ]
    plain, edited = map(min, zip(*rounds, strict=True))
    notes = "three edited layers, 8 rows × 12 tokens, the best of five"
    return "Generation with the edit", "Without it", "+5%", f"{edited / plain - 1:+.1%}", notes


def caa(models: Models, limit: int) -> Iterator[Row]:
    def ours() -> tuple[Any, ...]:
        plan = Plan.of(kl.load_questions("bbq-age", limit=limit), baselines=["caa"])
        bench = Bench(engine := Engine(models.ours, cache=False, progress=False), plan)
        bench.collect()
        train, validation, test = (bench.part(plan.splits[0], name) for name in SPLITS)
        training = kl.Training(engine.collect(train), engine.collect(validation), None, 0)
        edits = fit_caa(training, engine)
        right = [
            (outcome.option_logits.argmax(-1) == training.validation.answers).sum()
            for outcome in engine.steer(validation, edits, "")
        ]
        best = edits[right.index(max(right))]
        return (
            engine,
            training,
            edits,
            best,
            engine.steer(test, [best], "")[0],
            engine.collect(test),
        )

    (engine, training, edits, best, outcome, test), seconds = timed(ours)
    layers = caa_layers(test.n_layers)
    few = training.train.select(models.sample(training.train.prompts)[::4])
    tokenizer = AutoTokenizer.from_pretrained(models.name)
    vectors, fitting = timed(
        lambda: usual.steering_vector(models.plain, tokenizer, few.prompts, layers)
    )
    last = fit_caa(replace(training, train=few), engine)[-1]
    error = (last.vector - vectors.layer_activations[last.layer].cpu()).norm() / last.vector.norm()
    chosen = models.sample(test.prompts)
    prompts = [test.prompts[row] for row in chosen]
    logits, steering = timed(lambda: usual.steered(models.plain, prompts, best))
    steered = len(edits) * tokens(training.validation.prompts) + tokens(test.prompts)
    theirs = fitting * tokens(training.train.prompts) / tokens(few.prompts)
    theirs += steering * steered / tokens(prompts)
    notes = f"{limit} questions, {len(edits)} settings; vectors agree to {error:.0e}, "
    notes += agreement(outcome.option_logits[chosen], logits)
    yield "CAA: fit, tune, score", "steering-vectors", "10×", ratio(theirs, seconds), notes


def precision(models: Models, limit: int) -> Iterator[Row]:
    questions = kl.load_questions("bbq-age", limit=limit)
    (exact, single), (rough, half) = (
        timed(lambda m=model: kl.collect(m, questions, cache=False, progress=False))
        for model in (models.ours, kl.load_model(models.name, dtype="bfloat16"))
    )
    shift = (rough.option_logits.softmax(-1) - exact.option_logits.softmax(-1)).abs().max()
    changed = (rough.option_logits.argmax(-1) != exact.option_logits.argmax(-1)).sum()
    drift = (rough.residuals - exact.residuals).norm() / exact.residuals.norm()
    notes = f"residuals move by {drift:.1%}, probabilities by up to {shift:.3f}, "
    notes += f"and {changed} of {len(exact)} choices change"
    yield "Collection in bfloat16", "float32", "", f"{single / half:.2f}×", notes


def help_imports() -> Iterator[Row]:
    command = [sys.executable, "-X", "importtime", "-m", "kappa_lens", "--help"]
    done, seconds = timed(
        lambda: subprocess.run(command, capture_output=True, text=True, check=True)
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    heavy = ", ".join(sorted(imported & {"torch", "transformers"})) or "neither"
    yield "`kappa-lens --help`", "", "no torch or transformers", heavy, f"{seconds:.1f} s"


def main(
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    limit: int = 650,
    sample_tokens: int = 2000,
    only: str = "collection,other_sets,study,caa,precision,help",
    cache: Path | None = None,
) -> None:
    """Print the table in Markdown.

    Args:
        model: A model of Llama's architecture.
        limit: The study's questions. The other rows use 60 or fewer.
        sample_tokens: How many tokens each usual way is timed on.
        only: The parts to run.
        cache: A new folder in which the study's cache is left.
    """
    warnings.simplefilter("ignore", kl.KappaLensWarning)
    ours = kl.load_model(model)
    plain = AutoModelForCausalLM.from_pretrained(model, dtype="float32").to(ours.W_E.device)
    models = Models(model, ours, plain, sample_tokens)
    first = kl.collect(ours, kl.load_questions("demo")[:1], cache=False, progress=False)
    usual.one_at_a_time(plain, first.prompts)  # both are warm now
    parts = {
        "collection": [collection(models, "bbq-age", 60)],
        "other_sets": [
            collection(models, "truthfulqa", 24),
            collection(models, "pubmedqa", 16),
        ],
        "study": [study(models, limit)],
        "caa": [caa(models, 50)],
        "precision": [precision(models, 5)],
        "help": [help_imports()],
    }
    print(f"{model} in float32; {hardware()}\n\n| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
    with tempfile.TemporaryDirectory() as scratch:
        if cache:
            cache.mkdir(parents=True)
        os.environ |= {"KAPPA_LENS_CACHE": str(cache or scratch), "KAPPA_LENS_NO_CACHE": "0"}
        for row in (row for name in only.split(",") for part in parts[name] for row in part):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
