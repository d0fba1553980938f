"""From a model's name to its weights: whole, perhaps quantised, perhaps under a LoRA adapter."""

import hashlib
import logging
import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import xxhash

from kappa_lens.utils.errors import KappaLensError, warn

QUANTISED = ("8bit", "4bit")
_ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = ("config.json", _ADAPTER_CONFIG)


@dataclass(frozen=True)
class Checkpoint:
    """Stands in for the class that TransformerLens would load with."""

    base: str
    adapter: str | None
    bits: str | None
    device_map: Any  # a quantised model cannot be moved once it is loaded

    @classmethod
    def named(cls, name: str, bits: str | None, device_map: Any) -> "Checkpoint":
        if bits:
            _require_package("bitsandbytes", f"{bits} weights")
        if _kind_of_config(name) != _ADAPTER_CONFIG:
            return cls(name, None, bits, device_map)
        _require_package("peft", f"The adapter {name}")
        from peft import PeftConfig

        base = str(PeftConfig.from_pretrained(name).base_model_name_or_path)
        _kind_of_config(base)
        return cls(base, name, bits, device_map)

    def from_pretrained(self, name: str, **settings: Any) -> Any:
        from transformers import BitsAndBytesConfig

        if self.bits:
            settings["device_map"] = self.device_map
            settings["quantization_config"] = BitsAndBytesConfig(
                **{f"load_in_{self.bits}": True},
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=torch.bfloat16,
            )
        model = _with_all_weights(_loader_for(settings["config"]), name, **settings)
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):  # a kernel that gives no gradients
                module.support_avx512bf16_for_cpu = False
        return _adapted(model, self.adapter) if self.adapter else model


def full_name(name: str | Path) -> str:
    """A folder, or a full name on the hub. A folder such as phi-2 wins over that alias."""
    name = os.path.expanduser(name)
    if os.path.isdir(name):
        return name if name.startswith(".") else os.path.join(".", name)
    from transformer_lens.supported_models import MODEL_ALIASES

    return next((full for full, aliases in MODEL_ALIASES.items() if name in aliases), name)


def checkpoint_digest(name: str) -> str:
    """Changes with the weights that this name would load, or their base's. It loads none."""
    from huggingface_hub import hf_hub_download

    try:
        checkpoint = Checkpoint.named(full_name(name), None, None)
    except KappaLensError:  # loading it will say why
        return ""
    digest = xxhash.xxh3_128()
    for source in filter(None, (checkpoint.base, checkpoint.adapter)):
        if not Path(source).is_dir():  # the hub's files lie in a folder named after their commit
            config = Path(hf_hub_download(source, _kind_of_config(source)))
            digest.update(config.parent.name.encode())
            continue
        for path in sorted(path for path in Path(source).iterdir() if path.is_file()):
            with path.open("rb") as file:
                digest.update(
                    path.name.encode() + hashlib.file_digest(file, xxhash.xxh3_128).digest()
                )
    return digest.hexdigest()


def _loader_for(config: Any) -> Any:
    """Such as Mistral 3's, which has a vision tower and so is no `AutoModelForCausalLM`."""
    from transformer_lens.model_bridge.sources import transformers as source
    from transformers import AutoModelForCausalLM

    try:
        architecture = source.determine_architecture_from_hf_config(config)
    except ValueError:  # a family that only the plain model knows
        return AutoModelForCausalLM
    return source.get_hf_model_class_for_architecture(architecture)


def _adapted(model: Any, adapter: str) -> Any:
    from peft import PeftModel, load_peft_weights

    adapted = PeftModel.from_pretrained(model, adapter)
    # PEFT passes over weights that it has no place for, as when the base is another model.
    placed = {name.replace(".default", "") for name, _ in adapted.named_parameters()}
    stored = [name for name in load_peft_weights(adapter, "cpu") if ".lora_" in name]
    if unused := [n for n in stored if n not in placed and f"{n}.weight" not in placed]:
        raise KappaLensError(
            f"The model has no place for {len(unused)} of the weights of {adapter}, such as "
            f"{unused[0]}; check base_model_name_or_path in its {_ADAPTER_CONFIG}."
        )
    # Merged into quantised weights, most of the adapter would be rounded away.
    is_quantised = getattr(model, "is_quantized", False)
    return adapted.get_base_model() if is_quantised else adapted.merge_and_unload()


def _require_package(package: str, needer: str) -> None:
    if find_spec(package) is None:
        raise KappaLensError(f"{needer} cannot be loaded without {package}; pip install {package}.")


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


def _kind_of_config(name: str) -> str:
    """It tells a wrong name from a missing network, before any weights are fetched."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if Path(name).is_dir():
        for config in _CONFIGS:
            if (Path(name) / config).is_file():
                return config
        raise KappaLensError(f"The folder {name} has no config.json; name a model's folder.")
    try:
        for config in _CONFIGS:
            if isinstance(try_to_load_from_cache(name, config), str):
                return config
        # The client tries again where that may help. Our one error says how it ended.
        with patch.object(logging.getLogger("huggingface_hub.utils._http"), "disabled", True):
            if _downloads(name, _CONFIGS[0]):
                return _CONFIGS[0]
            hf_hub_download(name, _ADAPTER_CONFIG)
            return _ADAPTER_CONFIG
    except Exception as error:  # connection errors differ between the client's versions
        raise _hub_error(name, error) from error


def _downloads(name: str, file: str) -> bool:
    """False where the model exists, but has no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return bool(hf_hub_download(name, file))
    except errors.LocalEntryNotFoundError:
        raise
    except errors.EntryNotFoundError:
        return False


def _hub_error(name: str, error: Exception) -> KappaLensError:
    from huggingface_hub import errors

    # Where it has no copy to fall back on, the client wraps the error that it met.
    met = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = getattr(getattr(met, "response", None), "status_code", None)
    if isinstance(met, errors.GatedRepoError) or status == 403:
        return KappaLensError(
            f"The model {name!r} is gated; accept its terms on huggingface.co, then run "
            "`hf auth login` with a token that may read gated models."
        )
    if isinstance(met, errors.HFValidationError) or status in (400, 401, 404):
        return KappaLensError(
            f"Unknown model {name!r}: it is neither a folder nor a model that you can read on the "
            "Hugging Face hub; give its full name, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if status:
        return KappaLensError(f"The model hub answered {status}; try again later.")
    return KappaLensError(
        f"The model {name!r} is not downloaded and the Hugging Face hub cannot be reached; "
        "check the network, or name a local folder."
    )
