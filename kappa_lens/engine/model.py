"""Run one pass of a `HookedTransformer` or a `TransformerBridge`, and leave it as it was."""

import inspect
import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from kappa_lens.data.prompts import Prompt
from kappa_lens.edits.hooks.cache_memory import CACHE_ARGUMENTS, cache_among
from kappa_lens.engine.fast_paths import (
    Repeats,
    avoid_cudnn_attention,
    fuse_attention,
    share_repeats,
)
from kappa_lens.engine.kernels import end_fast_linear_layers, fast_linear_layers
from kappa_lens.engine.lens import Lens, measure_lens
from kappa_lens.engine.user_hooks.routing import HookRoute, is_users, route_hooks
from kappa_lens.utils.adapters import Hook, describe, is_bridge, require_hooks
from kappa_lens.utils.devices import index_on_device, to_device
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.patches import TemporaryPatches, attachments, lock_of

Resume = tuple[int, Float[Tensor, "batch position d_model"]]

_SWITCHES = {
    "hook_result": "use_attn_result",
    "hook_attn_in": "use_attn_in",
    "hook_mlp_in": "use_hook_mlp_in",
    **dict.fromkeys(("hook_q_input", "hook_k_input", "hook_v_input"), "use_split_qkv_input"),
}


class Model:
    """A `HookedTransformer` or `TransformerBridge`, with the user's hooks as they are now.

    Attributes:
        user_points: The hook points that carry a user's hooks, or will in every pass.
        is_low_precision: Whether it rounds enough for the layout of a batch to change an answer.
        n_tokens_run: How many have gone through it so far.
    """

    def __init__(self, raw: Any, fwd_hooks: Sequence[Hook] = ()) -> None:
        self.raw = raw
        self.description = describe(raw)
        self.is_bridge = is_bridge(raw)
        # Hugging Face's, which TransformerLens's own toy models lack.
        self.config: Any = getattr(raw.original_model, "config", None) if self.is_bridge else None
        self.n_layers: int = raw.cfg.n_layers
        self.dtype: torch.dtype = raw.W_E.dtype
        self.device: torch.device = raw.W_E.device
        self._is_quantised = self.is_bridge and getattr(raw.original_model, "is_quantized", False)
        is_narrow = self.dtype.itemsize < 4 or self._is_quantised
        self.is_low_precision = is_narrow or torch.is_autocast_enabled(self.device.type)
        self.points: dict[str, Any] = dict(raw.hook_dict)
        self.n_tokens_run = 0
        self.returned_state: Any = None  # a recurrent model's, after its last pass
        self._blocks_give_tuples = False  # as those of Bloom and some others do; seen in a pass
        roots = [raw, raw.original_model] if self.is_bridge else [raw]
        self.modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        self.fwd_hooks = list(fwd_hooks) if isinstance(fwd_hooks, Iterable) else [fwd_hooks]
        wanted = {name for pair in self.fwd_hooks for name in self._points_of(pair)}
        with lock_of(raw):
            self._attachments = attachments(self.modules)
            self.user_points = [
                point
                for name, point in self.points.items()
                if name in wanted or any(map(is_users, point.fwd_hooks))
            ]

    def _points_of(self, pair: Hook) -> list[str]:
        """List the hook points that a user's hook applies to.

        A hook that never runs is refused, since it would pass for an intervention without effect.
        """
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise KappaLensError(
                "fwd_hooks must be a list of (hook name, function) pairs, such as edit.hooks()."
            )
        key = pair[0]
        names = list(filter(key, self.points)) if callable(key) else [key]
        if not names:
            raise KappaLensError("A hook's filter matches no name in model.hook_dict.")
        require_hooks(self.points, names)
        switches = [_SWITCHES.get(name.rpartition(".")[2], "") for name in names]
        if not self.is_bridge and not any(getattr(self.raw.cfg, name, True) for name in switches):
            raise KappaLensError(
                f"{names[0]} is switched off, so its hook would never run; first call "
                f"model.set_{switches[0]}(True)."
            )
        return names

    @property
    def n_heads(self) -> int:
        return self.raw.cfg.n_heads

    @cached_property
    def gpus(self) -> set[torch.device]:
        return {weight.device for weight in self.raw.parameters() if weight.is_cuda}

    @cached_property
    def lens(self) -> Lens:
        return measure_lens(self.raw)

    @cached_property
    def cache_argument(self) -> str:
        """The name under which a Bridge's model takes what it remembers of earlier tokens."""
        accepted = inspect.signature(type(self.raw.original_model).forward).parameters
        return next((name for name in CACHE_ARGUMENTS if name in accepted), "")

    @property
    def is_stateful(self) -> bool:
        """Whether it makes a state of its own kind, as Mamba and RWKV do."""
        return self.is_bridge and self.cache_argument != "past_key_values"

    def has_same_hooks(self) -> bool:
        """Tell whether the model's hooks are still those that it had when this was made."""
        with lock_of(self.raw):
            return attachments(self.modules) == self._attachments

    def run(
        self,
        tokens: Int[Tensor, "batch position"],
        unembed: Int[Tensor, "batch kept"] | None = None,
        *,
        prompts: Sequence[Prompt] = (),
        names: Sequence[str] = (),
        hooks: Sequence[Hook] = (),
        resume: Resume | None = None,
        fused: bool = False,
        repeats: Repeats | None = None,
        route: HookRoute | None = None,
        gradients: bool = False,
        checks_hooks: bool = True,
        **inputs: Any,
    ) -> tuple[Float[Tensor, "batch kept vocabulary"], dict[str, Tensor]]:
        """Make one forward pass, and return its logits and the activations in `names`.

        Args:
            unembed: The positions that get logits; by default each row's last.
            prompts: What a user's hooks are told of the rows.
            names: The hook points whose activations are returned.
            hooks: Ours, which run after the user's.
            resume: A layer and its output. That block and the ones before it are skipped.
            fused: Use fused attention, within which no hook point fires.
            repeats: Positions that hold the same values, and are computed once.
            route: Calls the user's hooks, in place of the model.
            checks_hooks: False leaves it to the caller to `require_same_hooks` after some passes.
            inputs: The model's other arguments.
        """
        if gradients and self._is_quantised and any(map(_is_repacked, self.raw.parameters())):
            raise RuntimeError("bitsandbytes has repacked its weights for a kernel that has none")
        self.n_tokens_run += tokens.numel()
        if unembed is None:
            unembed = torch.full((len(tokens), 1), -1)
        if self.is_bridge:
            inputs = {"output_attentions": False, "use_cache": False} | inputs
        if names:
            inputs |= {"names_filter": list(names), "return_cache_object": False}
        forward = self.raw.run_with_cache if names else self.raw
        with lock_of(self.raw), torch.set_grad_enabled(gradients):
            if checks_hooks:
                self.require_same_hooks()
            patches = TemporaryPatches()
            try:
                self._set_up(patches, unembed, prompts, names, resume)
                self._speed_up(patches, names, fused, repeats)
                stops_early = bool(inputs.get("stop_at_layer"))
                with self._hooks_and_kernels(patches, hooks, route, stops_early):
                    result = forward(to_device(tokens, self.device), **inputs)
                    if route:
                        route.finish()
                patches.end()
            except BaseException as error:
                patches.end()
                if not isinstance(error, Exception):
                    patches.remove_new_hooks(self.modules)
                    end_fast_linear_layers(error)
                raise
            patches.require_alone()
            if checks_hooks:
                self.require_same_hooks()
        return result if names else (result, {})

    def require_same_hooks(self) -> None:
        if not self.has_same_hooks():
            raise KappaLensError(
                "The model's hooks changed while kappa_lens was running it, perhaps in another "
                "thread; attach them first, or give each thread a model of its own."
            )

    def _hooks_and_kernels(
        self,
        patches: TemporaryPatches,
        hooks: Sequence[Hook],
        route: HookRoute | None,
        stops_early: bool,
    ) -> ExitStack:
        with ExitStack() as stack:
            if self.fwd_hooks and (stops_early or route):  # they may lie in a block that is skipped
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", ".*attached and never fired")
            if self.fwd_hooks:
                stack.enter_context(self.raw.hooks(fwd_hooks=self.fwd_hooks))
            if route:
                route_hooks(patches, self.user_points, route)
            if hooks:
                stack.enter_context(self.raw.hooks(fwd_hooks=list(hooks)))
            if self.device.type == "cpu" and self.dtype == torch.float32:
                stack.enter_context(fast_linear_layers())
            return stack.pop_all()

    def _set_up(
        self,
        patches: TemporaryPatches,
        unembed: Int[Tensor, "batch kept"],
        prompts: Sequence[Prompt],
        names: Sequence[str],
        resume: Resume | None,
    ) -> None:
        def keep_positions(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            return index_on_device(arguments[0], torch.arange(len(unembed))[:, None], unembed)

        blocks = list(self.raw.blocks)
        patches.watch([*blocks, self.raw.unembed, *map(self.points.__getitem__, names)])
        patches.hold(self.raw.unembed.register_forward_pre_hook(keep_positions))
        for module in self.modules:
            if module.training:  # any one of them may hold dropout
                patches.set(vars(module), "training", False)
        if self.is_stateful:
            patches.hold(self.raw.original_model.register_forward_hook(self._see_state))
        if self.user_points:
            self._prepare_for_user_hooks(patches, prompts)
        if resume:
            # The Bridge's `start_at_layer` would still compute the earlier blocks.
            output: Any = resume[1].to(self.dtype)
            if self._blocks_give_tuples:
                output = (output,)
            for block in blocks[: resume[0] + 1]:
                patches.set(vars(block), "forward", lambda *_, **__: output)
        else:
            patches.hold(blocks[0].register_forward_hook(self._see_output))

    def _speed_up(
        self, patches: TemporaryPatches, names: Sequence[str], fused: bool, repeats: Repeats | None
    ) -> None:
        if self.device.type == "cuda":
            avoid_cudnn_attention(patches)
        if fused:
            fuse_attention(patches, self.raw)
        if repeats:
            wanted = {*map(self.points.__getitem__, names), *self.user_points}
            share_repeats(patches, self.raw.blocks, repeats, wanted)

    def _see_state(self, _model: Any, _inputs: Any, output: Any) -> None:
        self.returned_state = cache_among(output)

    def _see_output(self, _block: Any, _inputs: Any, output: Any) -> None:
        self._blocks_give_tuples = isinstance(output, tuple)

    def _prepare_for_user_hooks(self, patches: TemporaryPatches, prompts: Sequence[Prompt]) -> None:
        for point in self.user_points:
            patches.set(point.ctx, "prompts", list(prompts))
        # A hook that writes in place on the next block's input would alter what we cached.
        for block in self.raw.blocks:
            patches.hold(block.register_forward_hook(_copy_output))


def _is_repacked(weight: Tensor) -> bool:
    """Tell whether bitsandbytes has repacked a weight, which gradients would silently skip."""
    return getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False)


def _copy_output(_block: Any, _inputs: Any, output: Any) -> Any:
    return output.clone() if isinstance(output, Tensor) else (output[0].clone(), *output[1:])
