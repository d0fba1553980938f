"""Show that time grows in proportion to the questions, and that memory does not grow with them.

python benchmarks/scale.py studies
python benchmarks/scale.py probes
"""

import multiprocessing
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle, islice

import cyclopts
import torch
import transformers
from measuring import hardware, peak_gib, timed

import kappa_lens as kl
from kappa_lens.utils.disk.activation_store import ActivationStore
from kappa_lens.utils.memory import Budget

app = cyclopts.App()


def save_stand_in(folder: str) -> None:
    """A random Llama with large activations for its cost, and the demo model's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    texts = [kl.PromptFormat().render(q.text, q.options) for q in kl.load_questions("demo")]
    tokenizer.train_new_from_iterator([*texts, *["A B C"] * 99], 1024).save_pretrained(folder)
    sizes = {"hidden_size": 512, "intermediate_size": 32, "num_hidden_layers": 8, "head_dim": 16}
    config = transformers.LlamaConfig(vocab_size=1024, num_attention_heads=1, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def one_study(name: str, count: int, memory: float) -> tuple[float, float, float]:
    warnings.simplefilter("ignore", kl.KappaLensWarning)
    demo = islice(cycle(kl.load_questions("demo")), count)
    questions = [kl.Question(f"{q.text} ({n:04})", q.options, q.answer) for n, q in enumerate(demo)]
    model = kl.load_model(name)
    settings = {"alphas": [1, 10], "betas": [0], "baselines": ["caa"], "controls": False}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KAPPA_LENS_CACHE"] = cache
        study, seconds = timed(
            lambda: kl.run_study(model, questions, memory=memory, progress=False, **settings)
        )
    return seconds, 4 * study.activations.shape.numel() / 2**30, peak_gib()


@app.command
def studies(model: str | None = None, questions: int = 650, memory: float = 0.1) -> None:
    """A study, and one ten times as large, each in a process of its own.

    Args:
        model: By default a small random one, since a real one takes hours on a CPU.
        questions: The smaller study's size.
        memory: The budget, in GiB.
    """
    print(f"{hardware()}; a budget of {memory} GiB")
    with tempfile.TemporaryDirectory() as folder:
        if model is None:
            save_stand_in(folder)
        for count in (questions, 10 * questions):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, size, peak = pool.submit(
                    one_study, model or folder, count, memory
                ).result()
            print(
                f"{count} questions: {seconds:.1f} s, {size:.2f} GiB collected, peak {peak:.2f} GiB"
            )


@app.command
def probes(
    prompts: int = 20_000, layers: int = 32, width: int = 4096, train_tenths: int = 4
) -> None:
    """Fit both probes on noise of an 8B model's shape, with an answer planted from halfway on."""
    generator = torch.Generator().manual_seed(0)
    answers, choices = torch.randint(4, (2, prompts), generator=generator)
    directions = 3 * torch.randn(4, width, generator=generator) / width**0.5
    knows = (torch.arange(layers) >= layers // 2)[:, None]
    stack = ActivationStore.zeros((prompts, layers, width), Budget())
    for rows in torch.arange(prompts).split(100):
        noise = torch.randn(len(rows), layers, width, generator=generator)
        stack[rows.tolist()] = noise + knows * directions[answers[rows], None]
    tenths = ["train"] * train_tenths + ["validation"] * 2 + ["test"] * (8 - train_tenths)
    splits = list(islice(cycle(tenths), prompts))
    labelled = kl.Activations.from_tensors(
        torch.zeros(prompts, 1, 1), answers, choices, splits=splits
    )
    activations = replace(labelled, _stack=stack)
    gap, seconds = timed(lambda: kl.measure_gap(kl.fit_probes(activations), activations))
    before, after = gap["knowledge_accuracy"].groupby(knows[:, 0].numpy()).mean()
    print(
        f"{hardware()}\n{4 * stack.shape.numel() / 2**30:.1f} GiB of activations: {seconds:.0f} s"
    )
    print(f"Peak {peak_gib():.2f} GiB; accuracy {before:.1%} before the answer, {after:.1%} after")


if __name__ == "__main__":
    app()
