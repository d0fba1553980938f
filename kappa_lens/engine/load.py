"""Load a model by name, on the best device at hand."""

import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from kappa_lens.engine.checkpoints import QUANTISED, Checkpoint, full_name
from kappa_lens.engine.kernels import bfloat16_speedup
from kappa_lens.utils import processes
from kappa_lens.utils.devices import is_out_of_memory
from kappa_lens.utils.errors import KappaLensError, warn
from kappa_lens.utils.text import one_line

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_WORTH_THE_PRECISION = 1.5


def load_model(
    name: str | Path,
    *,
    dtype: str | torch.dtype = "float32",
    device: str | torch.device | Mapping[str, int | str] | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """A Hugging Face model name or a local folder, as a `TransformerBridge` with raw weights.

    TransformerLens's aliases, such as "gpt2-small", and its own toy models load too. The default
    device is CUDA if there is one (this process's own, under `accelerate launch`), and else the
    CPU. "auto" splits the model over all GPUs, and a dict is a
    `device_map`. `dtype="auto"` takes bfloat16 where it measures much faster, and warns; "8bit"
    and "4bit" quantise with bitsandbytes. A LoRA adapter is loaded onto its base model.
    """
    name = full_name(name)
    checkpoint, precision, place = _settled(name, dtype, device)
    from transformer_lens.model_bridge import TransformerBridge

    placement = {"device_map": device} if place is None else {"device": place}
    with _loading(name, dtype), _text_only():
        if _is_lens_toy(name):  # which is no Hugging Face model
            return TransformerBridge.boot_transformers(name, dtype=precision, **placement).eval()
        model = TransformerBridge.boot_transformers(
            full_name(checkpoint.base),
            dtype=precision,
            trust_remote_code=trust_remote_code,
            model_class=checkpoint,
            **placement,
        )
    if checkpoint.adapter:  # so that an edit knows it from its base
        model.cfg.model_name = name
    return model.eval()


def load_plain_model(
    name: str, dtype: str, device: str | None, trust_remote_code: bool
) -> tuple[Any, Any]:
    """The Hugging Face model itself, and its tokenizer."""
    name = full_name(name)
    checkpoint, precision, place = _settled(name, dtype, device)
    from transformers import AutoConfig, AutoTokenizer

    base, trust = checkpoint.base, {"trust_remote_code": trust_remote_code}
    with _loading(name, dtype), _text_only():
        settings = {"config": AutoConfig.from_pretrained(base, **trust), "dtype": precision}
        model = checkpoint.from_pretrained(base, device_map=place or device, **settings, **trust)
        tokenizer = AutoTokenizer.from_pretrained(base, **trust)
    if checkpoint.adapter:
        model.config.name_or_path = name
    if tokenizer.bos_token is None:  # as TransformerLens does, so that the prompts are the same
        tokenizer.bos_token = tokenizer.eos_token
    return model, tokenizer


def _is_lens_toy(name: str) -> bool:
    """Such as gelu-1l. Only TransformerLens 4 loads those as a Bridge."""
    with suppress(ImportError):
        from transformer_lens.model_bridge.sources.tl_legacy import TL_LEGACY_MODEL_NAMES

        return name in TL_LEGACY_MODEL_NAMES
    return False


@contextmanager
def _text_only() -> Iterator[None]:
    """Keeps the libraries from what a model needs only for images, and from Mistral's own format.

    TransformerLens has no switch for any of these, and the calling code moves between versions.
    """
    from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter
    from transformers import AutoTokenizer

    call = subprocess.check_call
    check = getattr(ArchitectureAdapter, "_check_required_libraries", None)

    def without_installs(command: Any, *arguments: Any, **settings: Any) -> int:
        if "pip" in command and "install" in command:  # torchvision, which may replace PyTorch
            raise PermissionError("kappa_lens reads only text, and installs nothing for images")
        return call(command, *arguments, **settings)

    def without_torchvision(adapter: Any) -> None:
        if check and adapter.required_libraries != ["torchvision"]:
            check(adapter)

    # With mistral-common installed, tekken.json would give a tokenizer with no chat template.
    with_template = partial(AutoTokenizer.from_pretrained, mistral_format=False)
    with (
        patch.object(subprocess, "check_call", without_installs),
        patch.object(
            ArchitectureAdapter, "_check_required_libraries", without_torchvision, create=True
        ),
        patch.object(AutoTokenizer, "from_pretrained", with_template),
    ):
        yield


def _settled(
    name: str, dtype: str | torch.dtype, device: Any
) -> tuple[Checkpoint, torch.dtype, str | None]:
    """The checked weights, dtype and device, which is None for a model that is to be split."""
    wanted, known = str(dtype).removeprefix("torch."), (*DTYPES, "auto", *QUANTISED)
    if wanted not in known:
        raise KappaLensError(f"Unknown dtype {dtype!r}; use one of {', '.join(known)}.")
    split = device == "auto" or isinstance(device, Mapping)
    if device is None or (device == "cuda" and torch.cuda.is_available()):
        device = best_device()
    place = None if split else _usable(device)
    checkpoint = Checkpoint.named(name, wanted if wanted in QUANTISED else None, place or device)
    if wanted == "auto":
        return checkpoint, _faster_dtype(place or best_device()), place
    return checkpoint, DTYPES.get(wanted, torch.bfloat16), place


@contextmanager
def _loading(name: str, dtype: str | torch.dtype) -> Iterator[None]:
    from transformers.utils import logging

    # Downloads keep their bars; the one for reading the weights, new in transformers 5, is clutter.
    set_tqdm_hook: Any = getattr(logging, "set_tqdm_hook", lambda hook: None)
    earlier = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    except KappaLensError:
        raise
    except Exception as error:  # the hub, safetensors and TransformerLens share no base class
        if is_out_of_memory(error):
            is_wide = str(dtype).endswith("float32")
            smaller = "bfloat16, which takes half" if is_wide else "8bit or 4bit"
            raise KappaLensError(
                f"Memory ran out while loading {name!r}; give dtype {smaller}, or device auto to "
                "split it over several GPUs."
            ) from error
        raise KappaLensError(
            f"Could not load the model {name!r} ({one_line(error)}); it must be a causal "
            "language model that TransformerLens supports, with its weights and tokenizer, and "
            "fit on its devices."
        ) from error
    finally:
        set_tqdm_hook(earlier)


def _faster_dtype(device: str) -> torch.dtype:
    if (speedup := min(processes.gathered(bfloat16_speedup(device)))) < _WORTH_THE_PRECISION:
        return torch.float32
    warn(
        f"Using bfloat16, which multiplies {speedup:.1f}× as fast here but is less precise.",
        depth=3,
    )
    return torch.bfloat16


def best_device() -> str:
    """TransformerLens's choice. It passes over Apple's GPU, which can give wrong results."""
    if torch.cuda.is_available() and processes.count() > 1:
        return f"cuda:{processes.local_rank()}"
    from transformer_lens.utilities.devices import get_device

    return str(get_device())


def _usable(device: str | torch.device) -> str:
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise KappaLensError(
            f"The device {str(device)!r} is not available here; use {best_device()!r}."
        ) from error
    return str(device)
