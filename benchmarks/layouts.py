"""Collection where one prefix tree a question will not do.

python benchmarks/layouts.py options    # many long options
python benchmarks/layouts.py hybrid     # Qwen 3.5's recurrent layers
python benchmarks/layouts.py hooked     # a HookedTransformer, so under TransformerLens 3
"""

import multiprocessing
import random
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import cyclopts
import torch
import transformers
from measuring import Row, hardware, peak_gib, print_table, ratio, timed
from transformer_lens.model_bridge import sources

import kappa_lens as kl
from kappa_lens.engine.kernels import fast_linear_layers

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET = {"cache": False, "progress": False}
app = cyclopts.App()


def _collect_long_options(count: int, fast: bool) -> tuple[float, float]:
    """Seconds, and the GiB by which the peak memory rose. It takes about 15,000 tokens."""
    model, rng = kl.load_model(SMALL), random.Random(0)
    words = [option for question in kl.load_questions("demo") for option in question.options]
    questions = [
        kl.Question(
            "Which list is best?", [" ".join(rng.sample(words, 9)) for _ in range(count)], 0
        )
        for _ in range(900 // count**2)
    ]
    kl.collect(model, kl.load_questions("demo")[:1], **QUIET)
    before = peak_gib()
    _, seconds = timed(lambda: kl.collect(model, questions, fast=fast, **QUIET))
    return seconds, peak_gib() - before


@app.command
def options() -> None:
    """Each side runs in a process of its own, for its peak memory."""

    def rows() -> Iterator[Row]:
        for count in (10, 16, 26):
            with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
                both = pool.map(partial(_collect_long_options, count), (True, False))
                (fast, grown), (plain, plain_grown) = both
            notes = f"memory rises by {grown:.2f} GiB, against {plain_grown:.2f}"
            yield (
                f"Collection's time, {count} long options",
                "`fast=False`",
                f"{fast / plain:.2f}×",
                notes,
            )

    spawn = multiprocessing.get_context("spawn")
    print_table(rows())


@app.command
def hybrid(limit: int = 60) -> None:
    """Eight random layers of Qwen 3.5 0.8B's width, since the real weights change no timing."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
    config = transformers.Qwen3_5TextConfig(vocab_size=len(tokenizer), **sizes)
    plain = transformers.Qwen3_5ForCausalLM(config).eval()
    model = sources.build_bridge_from_module(
        plain, "Qwen3_5ForCausalLM", hf_config=config, tokenizer=tokenizer
    )
    questions = kl.load_questions("bbq-age", limit=limit)
    kl.collect(model, questions[:1], **QUIET)
    (rows, fast), (expected, slow) = (
        timed(partial(kl.collect, model, questions, fast=fast, **QUIET)) for fast in (True, False)
    )
    notes = f"logits agree to {(rows.option_logits - expected.option_logits).abs().max():.0e}"
    print_table([("Collection, a hybrid", "`fast=False`", ratio(slow, fast), notes)])


@app.command
def hooked(limit: int = 60) -> None:
    """GPT-2, against `run_with_cache` on one prompt at a time, with the same kernel."""
    from transformer_lens import HookedTransformer

    model, questions = (
        HookedTransformer.from_pretrained("gpt2"),
        kl.load_questions("bbq-age", limit=limit),
    )
    kl.collect(model, questions[:1], **QUIET)
    rows, ours = timed(lambda: kl.collect(model, questions, **QUIET))

    def usual(prompt: kl.Prompt) -> torch.Tensor:
        tokens, wanted = torch.tensor([prompt.tokens]), lambda name: name.endswith("resid_post")
        return model.run_with_cache(tokens, names_filter=wanted)[0][0, -1, list(prompt.option_ids)]

    with torch.no_grad(), fast_linear_layers():
        logits, theirs = timed(lambda: torch.stack(list(map(usual, rows.prompts))))
    notes = f"logits agree to {(rows.option_logits - logits.cpu()).abs().max():.0e}"
    work, against = "Collection, a `HookedTransformer`", "`run_with_cache`, one at a time"
    print_table([(work, against, ratio(theirs, ours), notes)])


if __name__ == "__main__":
    warnings.simplefilter("ignore", kl.KappaLensWarning)
    print(hardware())
    app()
