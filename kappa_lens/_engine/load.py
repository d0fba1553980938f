"""Load a model by name, on the best device at hand."""

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from kappa_lens._engine.kernels import bfloat16_speedup
from kappa_lens._errors import KappaLensError, warn
from kappa_lens._resources import processes
from kappa_lens._text import one_line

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

    The default device is CUDA if there is one (this process's own, under `accelerate launch`),
    then Apple's GPU, then the CPU. "auto" splits the model over all GPUs, and a dict is a
    `device_map`. `dtype="auto"` takes bfloat16 where it measures much faster, and warns.
    """
    name = _unambiguous(name)
    precision, place = _settled(name, dtype, device)
    from transformer_lens.model_bridge import TransformerBridge

    placement = {"device_map": device} if place is None else {"device": place}
    with _loading(name), _without_installs():
        return TransformerBridge.boot_transformers(
            name,
            dtype=precision,
            trust_remote_code=trust_remote_code,
            model_class=_CheckedLoader,
            **placement,
        ).eval()


def load_plain_model(
    name: str, dtype: str, device: str | None, trust_remote_code: bool
) -> tuple[Any, Any]:
    """The Hugging Face model itself, and its tokenizer."""
    name = _unambiguous(name)
    precision, place = _settled(name, dtype, device)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with _loading(name):
        settings = {"device_map": place or device, "trust_remote_code": trust_remote_code}
        model = _with_all_weights(AutoModelForCausalLM, name, dtype=precision, **settings)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if tokenizer.bos_token is None:  # as TransformerLens does, so that the prompts are the same
        tokenizer.bos_token = tokenizer.eos_token
    return model, tokenizer


class _CheckedLoader:
    """Stands in for the class that TransformerLens would load with."""

    @staticmethod
    def from_pretrained(name: str, **settings: Any) -> Any:
        from transformer_lens.model_bridge.sources import transformers as source

        architecture = source.determine_architecture_from_hf_config(settings["config"])
        loader = source.get_hf_model_class_for_architecture(architecture)
        return _with_all_weights(loader, name, **settings)


def _with_all_weights(loader: Any, name: str, **settings: Any) -> Any:
    """transformers fills in a missing weight at random, and only logs that it has."""
    model, report = loader.from_pretrained(name, output_loading_info=True, **settings)
    unused = sorted(key for key in report["unexpected_keys"] if key.endswith("weight"))
    spare = (
        f" It holds {len(unused)} that the model does not use, such as {min(unused, default='')}."
    )
    if missing := sorted(report["missing_keys"]):
        raise KappaLensError(
            f"The checkpoint {name} lacks {len(missing)} of the model's weights, such as "
            f"{missing[0]}, which would be random; save it whole, with save_pretrained."
            + (spare if unused else "")
        )
    if unused:
        warn(f"Check that {name}'s config.json matches its weights.{spare}")
    return model


def _unambiguous(name: str | Path) -> str:
    """TransformerLens would take a folder such as phi-2 for its alias of a model on the hub."""
    name = os.path.expanduser(name)
    return os.path.join(".", name) if os.path.isdir(name) and not name.startswith(".") else name


@contextmanager
def _without_installs() -> Iterator[None]:
    """For a multimodal model, TransformerLens installs torchvision, which may replace PyTorch.

    Nothing but this patch stops it: it has no switch, and the calling code moves between versions.
    """
    call = subprocess.check_call

    def guarded(command: Any, *arguments: Any, **settings: Any) -> int:
        if "pip" in command and "install" in command:
            raise PermissionError("kappa_lens reads only text, and installs nothing for images")
        return call(command, *arguments, **settings)

    subprocess.check_call = guarded  # type: ignore[assignment]
    try:
        yield
    finally:
        subprocess.check_call = call


def _settled(name: str, dtype: str | torch.dtype, device: Any) -> tuple[torch.dtype, str | None]:
    """The checked dtype and device, which is None for a model that is to be split."""
    wanted = str(dtype).removeprefix("torch.")
    if wanted not in (*DTYPES, "auto"):
        raise KappaLensError(f"Unknown dtype {dtype!r}; use one of {', '.join(DTYPES)}, auto.")
    split = device == "auto" or isinstance(device, Mapping)
    if device is None or (device == "cuda" and torch.cuda.is_available()):
        device = best_device()
    place = None if split else _usable(device)
    _require_config(name)
    return DTYPES[wanted] if wanted in DTYPES else _faster_dtype(place or best_device()), place


@contextmanager
def _loading(name: str) -> Iterator[None]:
    from transformers.utils import logging

    # Downloads keep their bars; the one for reading the weights, new in transformers 5, is clutter.
    set_tqdm_hook: Any = getattr(logging, "set_tqdm_hook", lambda hook: None)
    earlier = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    except KappaLensError:
        raise
    except Exception as error:  # the hub, safetensors and TransformerLens share no base class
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
    if torch.cuda.is_available():
        return f"cuda:{processes.local_rank()}" if processes.count() > 1 else "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _usable(device: str | torch.device) -> str:
    try:
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise KappaLensError(
            f"The device {str(device)!r} is not available here; use {best_device()!r}."
        ) from error
    return str(device)


def _require_config(name: str) -> None:
    """Tell a wrong name from a missing network, quickly and before any weights are fetched."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    if Path(name).is_dir():
        if not (Path(name) / "config.json").is_file():
            raise KappaLensError(f"The folder {name} has no config.json; name a model's folder.")
        return
    try:
        if not isinstance(try_to_load_from_cache(name, "config.json"), str):
            get_hf_file_metadata(hf_hub_url(name, "config.json"))
    except errors.GatedRepoError as error:
        raise KappaLensError(
            f"The model {name!r} is gated; accept its terms on huggingface.co, then run "
            "`hf auth login`."
        ) from error
    except (errors.HFValidationError, errors.HfHubHTTPError) as error:
        status = getattr(getattr(error, "response", None), "status_code", 404)
        if status == 429 or status >= 500:
            raise KappaLensError(f"The model hub answered {status}; try again later.") from error
        raise KappaLensError(
            f"Unknown model {name!r}: it is neither a folder nor a model that you can read on the "
            "Hugging Face hub; give its full name, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        ) from error
    except Exception as error:  # connection errors differ between the hub client's versions
        raise KappaLensError(
            f"The model {name!r} is not downloaded and the Hugging Face hub cannot be reached; "
            "check the network, or name a local folder."
        ) from error
