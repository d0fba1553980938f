"""Load a model by name, on the best device at hand."""

import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from kappa_lens.engine.checkpoints import (
    QUANTISED,
    Checkpoint,
    Source,
    full_name,
    require_hub_access,
)
from kappa_lens.engine.kernels import bfloat16_speedup
from kappa_lens.utils import processes
from kappa_lens.utils.devices import is_out_of_memory
from kappa_lens.utils.errors import KappaLensError, warn
from kappa_lens.utils.text import one_line

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_LEAST_BFLOAT16_SPEEDUP = 1.5


def load_model(
    name: str | Path,
    *,
    revision: str | None = None,
    dtype: str | torch.dtype = "float32",
    device: str | torch.device | Mapping[str, int | str] | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Load a model from the Hugging Face hub or a folder, as a `TransformerBridge`.

    Its weights are not processed. A LoRA adapter is loaded onto its base model.

    Args:
        name: A name on the hub, a folder, or one of TransformerLens's aliases and toy models,
            such as "gpt2-small" and "gelu-1l".
        revision: A branch, tag or commit on the hub, such as "step1000". Probes, edits and results
            record it in their `origin`.
        dtype: "float32", "bfloat16" or "float16". "auto" takes bfloat16 where it measures much
            faster, and warns. "8bit" and "4bit" quantise with bitsandbytes.
        device: By default CUDA if there is one (this process's own, under `accelerate launch`),
            and otherwise the CPU. "auto" splits the model over all GPUs, and a dict is a
            `device_map`.
        trust_remote_code: Whether to run code that comes with the model.
    """
    source = Source(full_name(name), revision)
    checkpoint, precision, single_device = _resolve(source, dtype, device)
    from transformer_lens.model_bridge import TransformerBridge

    base = checkpoint.base
    placement = {"device_map": device} if single_device is None else {"device": single_device}
    with _explained_failures(source, base, dtype), _without_weights_bar(), _text_only():
        if _is_toy_model(source.name):  # which is no Hugging Face model, so has no class to replace
            _check_toy_model(checkpoint)
            toy = TransformerBridge.boot_transformers(source.name, dtype=precision, **placement)
            return toy.eval()
        model = TransformerBridge.boot_transformers(
            base.name,
            revision=base.revision,
            dtype=precision,
            trust_remote_code=trust_remote_code,
            model_class=checkpoint,
            **placement,
        )
    if checkpoint.adapter:  # so that an edit knows it from its base
        model.cfg.model_name = source.name
    model.cfg.revision = revision  # for `describe`, and for the cache's key
    return model.eval()


def load_plain_model(
    name: str, dtype: str, device: str | None, trust_remote_code: bool, revision: str | None = None
) -> tuple[Any, Any]:
    """Load the Hugging Face model itself and its tokenizer, without TransformerLens around it."""
    source = Source(full_name(name), revision)
    checkpoint, precision, _ = _resolve(source, dtype, device)
    from transformers import AutoConfig, AutoTokenizer

    base = checkpoint.base
    settings = {"revision": base.revision, "trust_remote_code": trust_remote_code}
    with _explained_failures(source, base, dtype), _without_weights_bar(), _text_only():
        model = checkpoint.from_pretrained(
            base.name,
            config=AutoConfig.from_pretrained(base.name, **settings),
            dtype=precision,
            **settings,
        )
        tokenizer = AutoTokenizer.from_pretrained(base.name, **settings)
    if checkpoint.adapter:
        model.config.name_or_path = source.name
    if tokenizer.bos_token is None:  # as TransformerLens does, so that the prompts are the same
        tokenizer.bos_token = tokenizer.eos_token
    return model, tokenizer


def _resolve(
    source: Source, dtype: str | torch.dtype, device: Any
) -> tuple[Checkpoint, torch.dtype, str | None]:
    """Check the arguments, and return the weights, the dtype and the device.

    The device is None for a model that is to be split over several.
    """
    dtype_name = str(dtype).removeprefix("torch.")
    known = [*DTYPES, "auto", *QUANTISED]
    if dtype_name not in known:
        raise KappaLensError(f"Unknown dtype {dtype!r}; use one of {', '.join(known)}.")

    if device is None or (device == "cuda" and torch.cuda.is_available()):
        device = best_device()
    is_split = device == "auto" or isinstance(device, Mapping)
    single_device = None if is_split else _require_device(device)

    bits = dtype_name if dtype_name in QUANTISED else None
    checkpoint = Checkpoint.of(source, bits, single_device or device)
    if bits:
        precision = torch.bfloat16
    elif dtype_name == "auto":
        precision = _faster_dtype(single_device or best_device())
    else:
        precision = DTYPES[dtype_name]
    return checkpoint, precision, single_device


def _is_toy_model(name: str) -> bool:
    """Say whether this is one of TransformerLens's own models, such as gelu-1l."""
    try:
        from transformer_lens.model_bridge.sources.tl_legacy import TL_LEGACY_MODEL_NAMES
    except ImportError:  # TransformerLens 3 does not load them as a Bridge
        return False
    return name in TL_LEGACY_MODEL_NAMES


def _check_toy_model(checkpoint: Checkpoint) -> None:
    name = checkpoint.base.name
    if checkpoint.bits:
        raise KappaLensError(f"{name} cannot be quantised; give dtype float32 or bfloat16.")
    if checkpoint.base.revision:
        raise KappaLensError(f"TransformerLens loads no revisions of {name}; leave it out.")


@contextmanager
def _text_only() -> Iterator[None]:
    """Keep the libraries from requiring or installing torchvision, and from Mistral's own format.

    TransformerLens has no switch for any of these.
    """
    from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter
    from transformers import AutoTokenizer

    check_call = subprocess.check_call
    check_libraries = ArchitectureAdapter._check_required_libraries

    def without_installs(command: Any, *arguments: Any, **settings: Any) -> int:
        if "pip" in command and "install" in command:  # torchvision, which may replace PyTorch
            raise PermissionError("kappa_lens reads only text, and installs nothing for images")
        return check_call(command, *arguments, **settings)

    def without_torchvision(adapter: Any) -> None:
        if adapter.required_libraries != ["torchvision"]:
            check_libraries(adapter)

    # With mistral-common installed, tekken.json would give a tokenizer with no chat template.
    with_template = partial(AutoTokenizer.from_pretrained, mistral_format=False)
    with (
        patch.object(subprocess, "check_call", without_installs),
        patch.object(ArchitectureAdapter, "_check_required_libraries", without_torchvision),
        patch.object(AutoTokenizer, "from_pretrained", with_template),
    ):
        yield


@contextmanager
def _without_weights_bar() -> Iterator[None]:
    """Hide transformers' progress bar for reading the weights. Downloads keep theirs."""
    from transformers.utils.logging import set_tqdm_hook

    def hidden(make_bar: Any, arguments: tuple, settings: dict[str, Any]) -> Any:
        return make_bar(*arguments, **settings | {"disable": True})

    earlier = set_tqdm_hook(hidden)
    try:
        yield
    finally:
        set_tqdm_hook(earlier)


@contextmanager
def _explained_failures(source: Source, base: Source, dtype: str | torch.dtype) -> Iterator[None]:
    """Turn any failure to load into an error that names the cause and the fix."""
    try:
        yield
    except KappaLensError:
        raise
    except Exception as error:  # the hub, safetensors and TransformerLens share no base class
        if is_out_of_memory(error):
            is_wide = str(dtype).endswith("float32")
            smaller = "bfloat16, which takes half" if is_wide else "8bit or 4bit"
            raise KappaLensError(
                f"Memory ran out while loading '{source}'; give dtype {smaller}, or device auto to "
                "split it over several GPUs."
            ) from error
        if isinstance(error, OSError):  # transformers calls a file absent if it cannot fetch it
            require_hub_access(base)
        raise KappaLensError(
            f"Could not load the model '{source}' ({one_line(error)}); it must be a causal "
            "language model that TransformerLens supports, with its weights and tokenizer, and "
            "fit on its devices."
        ) from error


def _faster_dtype(device: str) -> torch.dtype:
    """Choose bfloat16 if it measures much faster in every process, and otherwise float32."""
    speedup = min(processes.all_gather(bfloat16_speedup(device)))
    if speedup < _LEAST_BFLOAT16_SPEEDUP:
        return torch.float32
    warn(
        f"Using bfloat16, which multiplies {speedup:.1f}× as fast here but is less precise.",
        depth=3,
    )
    return torch.bfloat16


def best_device() -> str:
    """Return the default device, which is TransformerLens's choice.

    That passes over Apple's GPU, which can give wrong results.
    """
    if torch.cuda.is_available() and processes.count() > 1:
        return f"cuda:{processes.local_rank()}"
    from transformer_lens.utilities.devices import get_device

    return str(get_device())


def _require_device(device: str | torch.device) -> str:
    try:
        sample = torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise KappaLensError(
            f"The device {str(device)!r} is not available here; use {best_device()!r}."
        ) from error
    # With its number, since transformers would take "cuda" for the first GPU, not the current one.
    return str(sample.device if sample.is_cuda else device)
