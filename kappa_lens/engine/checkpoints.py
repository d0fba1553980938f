"""Find and load the weights behind a name, perhaps quantised or under a LoRA adapter."""

import hashlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import xxhash

from kappa_lens.utils.errors import KappaLensError, warn

QUANTISED = ("8bit", "4bit")
_MODEL_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = (_MODEL_CONFIG, _ADAPTER_CONFIG)


@dataclass(frozen=True)
class Checkpoint:
    """The weights behind a name. TransformerLens loads them by calling `from_pretrained`.

    Attributes:
        base: The name or folder of the whole model.
        adapter: That of a LoRA adapter to load onto it, if any.
        bits: "8bit" or "4bit" to quantise it.
        device_map: Where a quantised model goes, since it cannot be moved once it is loaded.
    """

    base: str
    adapter: str | None
    bits: str | None
    device_map: Any

    @classmethod
    def named(cls, name: str, bits: str | None, device_map: Any) -> "Checkpoint":
        """Find out whether `name` is a model or an adapter, without fetching any weights."""
        if bits:
            _require_package("bitsandbytes>=0.48", f"{bits} weights")
        if _config_name(name) == _MODEL_CONFIG:
            return cls(name, None, bits, device_map)
        _require_package("peft", f"The adapter {name}")
        from peft import PeftConfig

        base = full_name(str(PeftConfig.from_pretrained(name).base_model_name_or_path))
        _config_name(base)  # which raises if the base is missing
        return cls(base, name, bits, device_map)

    def from_pretrained(self, name: str, **settings: Any) -> Any:
        """Load the Hugging Face model, quantised and adapted as this checkpoint says."""
        from transformers import BitsAndBytesConfig

        if self.bits:
            settings["device_map"] = self.device_map
            settings["quantization_config"] = BitsAndBytesConfig(
                load_in_8bit=self.bits == "8bit",
                load_in_4bit=self.bits == "4bit",
                bnb_4bit_quant_type="nf4",
                bnb_4bit_compute_dtype=torch.bfloat16,
            )
        model = _load_all_weights(_model_class(settings["config"]), name, **settings)
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):  # a kernel that gives no gradients
                module.support_avx512bf16_for_cpu = False
        return _load_adapter(model, self.adapter) if self.adapter else model


def full_name(name: str | Path) -> str:
    """Resolve a name to a folder or a full name on the hub. A folder wins over an alias."""
    name = os.path.expanduser(name)
    if os.path.isdir(name):
        return name if name.startswith(".") else os.path.join(".", name)
    from transformer_lens.supported_models import MODEL_ALIASES

    for official_name, aliases in MODEL_ALIASES.items():
        if name in aliases:
            return official_name
    return name


def checkpoint_digest(name: str) -> str:
    """Hash the weights that a name would load, and their base's, without loading the model."""
    from huggingface_hub import hf_hub_download

    try:
        checkpoint = Checkpoint.named(full_name(name), None, None)
    except KappaLensError:  # loading it will say why
        return ""
    digest = xxhash.xxh3_128()
    for source in filter(None, (checkpoint.base, checkpoint.adapter)):
        if not Path(source).is_dir():  # the hub's files lie in a folder named after their commit
            config = Path(hf_hub_download(source, _config_name(source)))
            digest.update(config.parent.name.encode())
            continue
        for path in sorted(path for path in Path(source).iterdir() if path.is_file()):
            with path.open("rb") as file:
                content = hashlib.file_digest(file, xxhash.xxh3_128).digest()
            digest.update(path.name.encode() + content)
    return digest.hexdigest()


def _model_class(config: Any) -> Any:
    """Return the class that loads this family. One with a vision tower needs its own."""
    from transformer_lens.model_bridge.sources import transformers as source
    from transformers import AutoModelForCausalLM

    try:
        architecture = source.determine_architecture_from_hf_config(config)
    except ValueError:  # a family that only the plain model knows
        return AutoModelForCausalLM
    return source.get_hf_model_class_for_architecture(architecture)


def _load_adapter(model: Any, adapter: str) -> Any:
    """Load a LoRA adapter onto a model, and merge it unless the model is quantised."""
    from peft import PeftModel, load_peft_weights

    adapted = PeftModel.from_pretrained(model, adapter)
    # PEFT passes over weights that it has no place for, as when the base is another model.
    placed = {name.replace(".default", "") for name, _ in adapted.named_parameters()}
    stored = [name for name in load_peft_weights(adapter, "cpu") if ".lora_" in name]
    unused = [name for name in stored if name not in placed and f"{name}.weight" not in placed]
    if unused:
        raise KappaLensError(
            f"The model has no place for {len(unused)} of the weights of {adapter}, such as "
            f"{unused[0]}; check base_model_name_or_path in its {_ADAPTER_CONFIG}."
        )
    # Merged into quantised weights, most of the adapter would be rounded away.
    is_quantised = getattr(model, "is_quantized", False)
    return adapted.get_base_model() if is_quantised else adapted.merge_and_unload()


def _require_package(requirement: str, subject: str) -> None:
    from transformers.utils.versions import require_version

    try:
        require_version(requirement)
    except ImportError as error:
        raise KappaLensError(
            f"{subject} cannot be loaded without {requirement}; pip install '{requirement}'."
        ) from error


def _load_all_weights(loader: Any, name: str, **settings: Any) -> Any:
    """Load a model, and refuse it if a weight is missing.

    transformers would fill that weight in at random, and only log that it has.
    """
    model, report = loader.from_pretrained(name, output_loading_info=True, **settings)
    unused = sorted(key for key in report["unexpected_keys"] if key.endswith("weight"))
    about_unused = ""
    if unused:
        about_unused = f" It holds {len(unused)} that the model does not use, such as {unused[0]}."
    missing = sorted(report["missing_keys"])
    if missing:
        raise KappaLensError(
            f"The checkpoint {name} lacks {len(missing)} of the model's weights, such as "
            f"{missing[0]}, which would be random; save it whole, with save_pretrained."
            + about_unused
        )
    if unused:
        warn(f"Check that {name}'s config.json matches its weights.{about_unused}")
    return model


def _config_name(name: str) -> str:
    """Return the name of the configuration file that a folder or a repository has.

    Its errors tell a wrong name from a missing network, before any weights are fetched.
    """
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
            if _hub_has_file(name, _MODEL_CONFIG):
                return _MODEL_CONFIG
            hf_hub_download(name, _ADAPTER_CONFIG)
            return _ADAPTER_CONFIG
    except Exception as error:  # connection errors differ between the client's versions
        raise _hub_error(name, error) from error


def _hub_has_file(name: str, file: str) -> bool:
    """Fetch a small file, and return False if the repository exists but lacks it."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return bool(hf_hub_download(name, file))
    except errors.LocalEntryNotFoundError:
        raise
    except errors.EntryNotFoundError:
        return False


def require_hub_access(name: str) -> None:
    """Raise if this is a model on the hub whose weights the hub will not serve now."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    if Path(name).is_dir():
        return
    try:
        get_hf_file_metadata(hf_hub_url(name, "model.safetensors"))
    except errors.EntryNotFoundError:  # the hub did answer, and the weights may have other names
        return
    except Exception as error:
        raise _hub_error(name, error) from error


def _hub_error(name: str, error: Exception) -> KappaLensError:
    """Explain why the hub did not give a model."""
    from huggingface_hub import errors

    # Where it has no copy to fall back on, the client wraps the error that it met.
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    if isinstance(cause, errors.GatedRepoError) or status == 403:
        return KappaLensError(
            f"The model {name!r} is gated; accept its terms on huggingface.co, then run "
            "`hf auth login` with a token that may read gated models."
        )
    if isinstance(cause, errors.HFValidationError) or status in (400, 401, 404):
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
