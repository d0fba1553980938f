"""Find and load the weights behind a name, perhaps quantised or under a LoRA adapter."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from kappa_lens.utils.disk.hub import hub_error, quiet_retries
from kappa_lens.utils.errors import KappaLensError, warn

QUANTISED = ("8bit", "4bit")
_MODEL_CONFIG = "config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = (_MODEL_CONFIG, _ADAPTER_CONFIG)


@dataclass(frozen=True)
class Source:
    """A folder, or a repository on the hub at a revision. None stands for its main branch."""

    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()


@dataclass(frozen=True)
class Checkpoint:
    """The weights behind a name. TransformerLens loads them by calling `from_pretrained`.

    Attributes:
        base: The whole model.
        adapter: A LoRA adapter to load onto it, if any.
        bits: "8bit" or "4bit" to quantise it.
        device_map: Where the weights go as they are read.
    """

    base: Source
    adapter: Source | None
    bits: str | None
    device_map: Any

    @classmethod
    def of(cls, source: Source, bits: str | None, device_map: Any) -> "Checkpoint":
        """Find out whether `source` is a model or an adapter, without fetching any weights."""
        _check_revision(source)
        if bits:
            _require_package("bitsandbytes>=0.48", f"{bits} weights")
        if _config_name(source) == _MODEL_CONFIG:
            return cls(source, None, bits, device_map)
        _require_package("peft", f"The adapter {source}")
        from peft import PeftConfig

        config = PeftConfig.from_pretrained(source.name, revision=source.revision)
        base = Source(full_name(str(config.base_model_name_or_path)))
        if not base.is_folder:  # an adapter may say which revision it was trained on
            base = Source(base.name, config.revision)
        _config_name(base)  # which raises if the base is missing
        return cls(base, source, bits, device_map)

    def from_pretrained(self, name: str, **settings: Any) -> Any:
        """Load the Hugging Face model, quantised and adapted as this checkpoint says."""
        from transformers import BitsAndBytesConfig

        # TransformerLens would first load the whole model into the host's memory, and then move it.
        settings.setdefault("device_map", self.device_map)
        if self.bits:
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


def checkpoint_digest(name: str, revision: str | None = None) -> str:
    """Hash the weights that a name would load, and their base's, without loading the model."""
    from huggingface_hub import hf_hub_download

    try:
        checkpoint = Checkpoint.of(Source(full_name(name), revision), None, None)
    except KappaLensError:  # loading it will say why
        return ""
    digest = xxhash.xxh3_128()
    for source in filter(None, (checkpoint.base, checkpoint.adapter)):
        if not source.is_folder:  # the hub's files lie in a folder named after their commit
            config = hf_hub_download(source.name, _config_name(source), revision=source.revision)
            digest.update(Path(config).parent.name.encode())
            continue
        for path in sorted(path for path in Path(source.name).iterdir() if path.is_file()):
            with path.open("rb") as file:
                content = hashlib.file_digest(file, xxhash.xxh3_128).digest()
            digest.update(path.name.encode() + content)
    return digest.hexdigest()


def _check_revision(source: Source) -> None:
    revision = source.revision
    if revision is None:
        return
    if not isinstance(revision, str) or not revision.strip():
        raise KappaLensError(
            f"The revision is {revision!r}; give the name of a branch, a tag or a commit, such as "
            "'step1000'."
        )
    if source.is_folder:
        raise KappaLensError(
            f"{source.name} is a folder, and only a model on the hub has revisions; leave out the "
            f"revision {revision!r}, or give the model's name on the hub."
        )


def _model_class(config: Any) -> Any:
    """Return the class that loads this family. One with a vision tower needs its own."""
    from transformer_lens.model_bridge.sources import transformers as source
    from transformers import AutoModelForCausalLM

    try:
        architecture = source.determine_architecture_from_hf_config(config)
    except ValueError:  # a family that only the plain model knows
        return AutoModelForCausalLM
    return source.get_hf_model_class_for_architecture(architecture)


def _load_adapter(model: Any, adapter: Source) -> Any:
    """Load a LoRA adapter onto a model, and merge it unless the model is quantised."""
    from peft import PeftModel, load_peft_weights

    adapted = PeftModel.from_pretrained(model, adapter.name, revision=adapter.revision)
    # PEFT passes over weights that it has no place for, as when the base is another model.
    placed = {name.replace(".default", "") for name, _ in adapted.named_parameters()}
    weights = load_peft_weights(adapter.name, "cpu", revision=adapter.revision)
    stored = [name for name in weights if ".lora_" in name]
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


def _config_name(source: Source) -> str:
    """Return the name of the configuration file that a folder or a repository has.

    Its errors tell a wrong name from a missing network, before any weights are fetched.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    name, revision = source.name, source.revision
    if source.is_folder:
        for config in _CONFIGS:
            if (Path(name) / config).is_file():
                return config
        raise KappaLensError(f"The folder {name} has no config.json; name a model's folder.")
    try:
        for config in _CONFIGS:
            if isinstance(try_to_load_from_cache(name, config, revision=revision), str):
                return config
        with quiet_retries():
            if _hub_has_file(source, _MODEL_CONFIG):
                return _MODEL_CONFIG
            hf_hub_download(name, _ADAPTER_CONFIG, revision=revision)
            return _ADAPTER_CONFIG
    except Exception as error:  # connection errors differ between the client's versions
        raise _hub_error(source, error) from error


def _hub_has_file(source: Source, file: str) -> bool:
    """Fetch a small file, and return False if the repository exists but lacks it."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return bool(hf_hub_download(source.name, file, revision=source.revision))
    except errors.LocalEntryNotFoundError:
        raise
    except errors.EntryNotFoundError:
        return False


def require_hub_access(source: Source) -> None:
    """Raise if this is a model on the hub whose weights the hub will not serve now."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    if source.is_folder:
        return
    try:
        get_hf_file_metadata(hf_hub_url(source.name, "model.safetensors", revision=source.revision))
    except errors.EntryNotFoundError:  # the hub did answer, and the weights may have other names
        return
    except Exception as error:
        raise _hub_error(source, error) from error


def _hub_error(source: Source, error: Exception) -> KappaLensError:
    """Explain why the hub did not give a model."""
    return hub_error(
        error,
        subject=f"The model '{source}'",
        repository=source.name,
        revision=source.revision,
        if_unknown=(
            f"Unknown model '{source}': it is neither a folder nor a model that you can read on "
            "the Hugging Face hub; give its full name, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        ),
    )
