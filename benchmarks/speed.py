"""Print the speed table: each part of a study against the usual way, in one run.

    pip install --no-deps steering-vectors
    python benchmarks/speed.py

Our side is timed whole. The usual way is timed on a sample of prompts or layers, and scaled.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import cyclopts
import default_study
import generating
import torch
import under_hooks
import usual
from measuring import Row, hardware, print_table, ratio, timed
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import kappa_lens as kl
from kappa_lens.edits.baselines import caa as fit_caa
from kappa_lens.edits.baselines import caa_layers
from kappa_lens.engine import kernels
from kappa_lens.engine.batches.sizes import sizes_for
from kappa_lens.engine.engine import Engine
from kappa_lens.engine.model import Model
from kappa_lens.probing.fitting import fit_layers
from kappa_lens.study.catalogue import methods_for
from kappa_lens.study.data import StudyData
from kappa_lens.study.runner import StudyRunner

GRID = {"alphas": [1, 2, 5, 10, 20, 30], "betas": [0, 2, 4, 6]}
SPLITS = ("train", "validation", "test")
SETTINGS = 3 * 6 * 4
_OPERATORS = ("::mm", "::addmm", "_linear_pointwise"), ("scaled_dot_product",)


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


def collection(models: Models, questions: Sequence[kl.Question], data: str) -> Iterator[Row]:
    rows, seconds = timed(lambda: kl.collect(models.ours, questions, cache=False, progress=False))
    chosen = models.sample(rows.prompts)
    prompts = [rows.prompts[row] for row in chosen]
    scale = tokens(rows.prompts) / tokens(prompts)
    work = f"Collection, {data}"

    with kernels.fast_linear_layers():
        logits, single = timed(lambda: usual.one_at_a_time(models.plain, prompts))
        batches = [
            timed(lambda m=m: usual.batched(m, prompts)) for m in (models.plain, models.ours)
        ]
    fewer = ratio(tokens(rows.prompts), packed_tokens(rows.prompts))
    notes = f"{len(questions)} questions in {seconds:.0f} s; packing runs {fewer} fewer tokens"
    yield work, "Hugging Face, one at a time", ratio(scale * single, seconds), notes
    notes = agreement(
        rows.option_logits[chosen].repeat(3, 1), torch.cat([logits, *(z for z, _ in batches)])
    )
    fastest = min(seconds for _, seconds in batches)
    yield work, "The faster batched way", ratio(scale * fastest, seconds), notes


def efficiency(models: Models, questions: Sequence[kl.Question]) -> Iterator[Row]:
    """In float32, and in bfloat16."""
    found = []
    for dtype, model in (("float32", models.ours), ("bfloat16", None)):
        model = model or kl.load_model(models.name, dtype=dtype)
        collect = partial(kl.collect, model, cache=False, progress=False)
        collect(questions[:1])
        found.append(timed(partial(collect, questions)))
        rate = useful_flops(models, found[-1][0].prompts) / found[-1][1]
        best = best_flops(models, getattr(torch, dtype))
        with torch.profiler.profile() as profile:
            _, whole = timed(partial(collect, questions[: len(questions) // 4]))
        products, attention = (share_of(profile, whole, *names) for names in _OPERATORS)
        notes = f"{rate / 1e9:.0f} of {best / 1e9:.0f} GFLOP/s; "
        notes += f"products take {products:.0%} of the time, and attention {attention:.0%}"
        yield f"Useful FLOP/s, {dtype}", "The best matrix product", f"{rate / best:.0%}", notes
    (exact, single), (rough, half) = found
    changed = (rough.option_logits.argmax(-1) != exact.option_logits.argmax(-1)).sum()
    drift = (rough.residuals - exact.residuals).norm() / exact.residuals.norm()
    notes = f"residuals move by {drift:.1%}, and {changed} of {len(exact)} choices change"
    yield "Collection in bfloat16", "float32", ratio(single, half), notes


def share_of(profile: Any, seconds: float, *operators: str) -> float:
    events = [e for e in profile.key_averages() if any(name in e.key for name in operators)]
    return sum(event.self_cpu_time_total for event in events) / 1e6 / seconds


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
def best_flops(models: Models, dtype: torch.dtype) -> float:
    """Each of a block's products at its fastest: the best kernel, and the best of many tries."""
    rows, seconds = sizes_for(Model(models.ours)).first_pass, 0.0
    has_onednn = models.plain.device.type == "cpu" and torch.backends.mkldnn.is_available()
    products = [torch.nn.functional.linear]
    products += [kernels._onednn_linear] * (has_onednn and dtype == torch.float32)
    for weight in (weight.to(dtype) for weight in block_weights(models)):
        inputs = torch.randn(rows, weight.shape[1]).to(weight)
        seconds += min(timed(lambda f=f, x=inputs, w=weight: f(x, w))[1] for f in products * 15)
    return 2 * rows * sum(weight.numel() for weight in block_weights(models)) / seconds


def study(models: Models, questions: Sequence[kl.Question]) -> Iterator[Row]:
    settings = GRID | {"first_layers": [2 * models.ours.cfg.n_layers // 3], "progress": False}
    settings |= {"baselines": (), "controls": False, "portable": False, "cache": False}
    found, seconds = timed(lambda: kl.run_study(models.ours, questions, **settings))
    train, validation, test = map(found.activations.split, ("train", "validation", "test"))

    (_, losses, _), fitting = timed(lambda: fit_layers(train, validation, ["knowledge"]))
    layers = list(range(train.n_layers // 8, train.n_layers, max(1, train.n_layers // 4)))
    theirs, slow = timed(lambda: [usual.probe_loss(train, validation, n) for n in layers])
    slow *= train.n_layers / len(layers)
    notes = f"validation loss {losses[layers].mean():.4f} against {sum(theirs) / len(theirs):.4f}"
    yield "Probes", "scikit-learn", ratio(slow, fitting), f"{fitting:.1f} s; {notes}"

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
    yield "A setting of the sweep", "A hooked full pass", ratio(full_pass, each), notes

    # Two probes a layer, the sweep on validation, and three edits on test.
    usually = single * tokens(found.activations.prompts) + 2 * slow
    usually += SETTINGS * full_pass + 3 * hooked * tokens(test.prompts)
    sweeping = found.results["timings"]["sweep"] / seconds
    notes = f"{len(questions)} questions in {seconds:.0f} s, of which {sweeping:.0%} is the sweep, "
    notes += f"against an estimated {usually / 3600:.1f} hours"
    yield "The whole study", "The usual way", ratio(usually, seconds), notes


def caa(models: Models, limit: int) -> Iterator[Row]:
    def ours() -> tuple[Any, ...]:
        config = kl.StudyConfig(baselines=["caa"], portable=False)
        data = StudyData.of(kl.load_questions("bbq-age", limit=limit), config)
        engine = Engine(models.ours, cache=False, progress=False)
        runner = StudyRunner(engine, config, data, methods_for(config, data))
        runner.collect()
        train, validation, test = (runner.prompts_in(data.folds[0], name) for name in SPLITS)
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
    yield "CAA: fit, tune, score", "steering-vectors", ratio(theirs, seconds), notes


def exploring(models: Models, questions: Sequence[kl.Question]) -> Iterator[Row]:
    """Each move replays the last token, and makes all that the page draws but the replies."""
    study = kl.run_study(models.ours, questions, baselines=(), controls=False, progress=False)
    explorer = kl.explore(models.ours, study)
    prompt, depth = explorer._closeup.prompt, models.ours.cfg.n_layers
    with kernels.fast_linear_layers():
        full_pass = min(
            timed(lambda: usual.one_at_a_time(models.plain, [prompt]))[1] for _ in "123"
        )
    for method in ("kappa", "kappa-portable"):
        explorer.method = method
        _, first = timed(partial(setattr, explorer, "layer", 0))  # may measure the Jacobian
        settings = [("alpha", alpha) for alpha in (0.5, 2.0, 5.0)]
        settings += [("layer", layer) for layer in range(depth - 1, -1, -3)]
        moves = [timed(partial(setattr, explorer, *setting))[1] for setting in settings]
        notes = f"the mean of {len(moves)} moves over all depths; the slowest took "
        notes += f"{max(moves) / full_pass:.2f}, and one before them {first / full_pass:.2f}"
        mean = sum(moves) / len(moves) / full_pass
        yield f"A slider's time, `{method}`", "One pass over that prompt", f"{mean:.2f}×", notes


def crowded() -> Iterator[Row]:
    """A small study's own count of its time, alone and beside a process that spins."""

    def seconds() -> float:
        with tempfile.TemporaryDirectory() as out:
            flags = (
                f"--limit 24 --no-cache --no-controls --no-portable --baselines none --out {out}"
            )
            command = [sys.executable, "-m", "kappa_lens", "run", *flags.split()]
            subprocess.run(command, capture_output=True, check=True)
            return json.loads(Path(out, "results.json").read_bytes())["seconds"]

    alone = seconds()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            beside = seconds()
        finally:
            busy.kill()
    yield "A run's time beside a busy process", "Alone", ratio(beside, alone), "24 demo questions"


def help_imports() -> Iterator[Row]:
    command = [sys.executable, "-X", "importtime", "-m", "kappa_lens", "--help"]
    done, seconds = timed(
        lambda: subprocess.run(command, capture_output=True, text=True, check=True)
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    heavy = ", ".join(sorted(imported & {"torch", "transformers"})) or "neither"
    yield "`kappa-lens --help`", "Importing torch and transformers", heavy, f"{seconds:.1f} s"


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    limit: int = 200,
    sample_tokens: int = 2000,
    only: str | None = None,
    cache: Path | None = None,
) -> None:
    """Print the table in Markdown.

    Args:
        model: A model of Llama's architecture.
        limit: The questions of the studies. The other rows use 60 or fewer.
        sample_tokens: How many tokens each usual way is timed on.
        only: The parts to run, with commas between them. By default all.
        cache: A new folder in which the study's cache is left.
    """
    warnings.simplefilter("ignore", kl.KappaLensWarning)
    ours = kl.load_model(model)
    plain = AutoModelForCausalLM.from_pretrained(model, dtype="float32").to(ours.W_E.device)
    models = Models(model, ours, plain, sample_tokens)
    first = kl.collect(ours, kl.load_questions("demo")[:1], cache=False, progress=False)
    usual.one_at_a_time(plain, first.prompts)  # both are warm now

    def sample(data: str, count: int) -> tuple[Sequence[kl.Question], str]:
        return kl.load_questions(data, limit=count), f"`{data}`"

    parts = {
        "collection": lambda: collection(models, *sample("bbq-age", 60)),
        "other_sets": lambda: chain(
            collection(models, *sample("truthfulqa", 40)),
            collection(models, *sample("pubmedqa", 24)),
        ),
        "efficiency": lambda: efficiency(models, sample("bbq-age", 60)[0]),
        "study": lambda: study(models, sample("bbq-age", limit)[0]),
        "hooks": lambda: under_hooks.studies(ours, sample("bbq-age", 60)[0]),
        "ablation": lambda: under_hooks.ablation(ours, sample("bbq-age", 30)[0]),
        "default": lambda: default_study.rows(ours, sample("bbq-age", limit)[0]),
        "generation": lambda: generating.rows(ours, plain, sample("bbq-age", 20)[0]),
        "explorer": lambda: exploring(models, sample("bbq-age", 20)[0]),
        "caa": lambda: caa(models, 50),
        "crowded": crowded,
        "help": help_imports,
    }
    print(f"{model} in float32; {hardware()}\n")
    with tempfile.TemporaryDirectory() as scratch:
        if cache:
            cache.mkdir(parents=True)
        os.environ |= {"KAPPA_LENS_CACHE": str(cache or scratch), "KAPPA_LENS_NO_CACHE": "0"}
        print_table(row for name in (only.split(",") if only else parts) for row in parts[name]())


if __name__ == "__main__":
    cyclopts.run(main)
