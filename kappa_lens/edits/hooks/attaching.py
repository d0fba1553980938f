"""Puts an edit's hooks on a model: as (name, function) pairs, or for one `with` block."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kappa_lens.edits.hooks.edit_hooks import EditHooks
from kappa_lens.edits.hooks.edited_model import EditedModel
from kappa_lens.edits.hooks.plain import is_plain, plain_hooks
from kappa_lens.edits.hooks.watching import Watcher, lens_models
from kappa_lens.probing.activations import hook_name
from kappa_lens.utils.adapters import Hook, describe, require_hooks
from kappa_lens.utils.errors import KappaLensError, warn
from kappa_lens.utils.patches import lock_of

LOGITS = "unembed.hook_out"


class _Pairs:
    """Watches its models for as long as any of its pairs lives."""

    def __init__(self, hooks: EditHooks, models: Sequence[Any]) -> None:
        self._hooks, self._targets = hooks, []
        for watcher in map(Watcher.of, models):
            watcher.start()
            weakref.finalize(self, watcher.stop)
            self._targets.append(EditedModel(watcher, hooks.origin))

    def listed(self, point: str) -> list[Hook]:
        check = partial(
            _require_reached, weakref.ref(self), hook_name(point, self._hooks.layers[0])
        )
        for target in self._targets:
            target.watcher.checks.append(check)
            weakref.finalize(self, target.watcher.checks.remove, check)
        layers = {hook_name(point, layer): layer for layer in self._hooks.layers}
        sites = layers | ({LOGITS: None} if self._hooks.writes_logits else {})
        return [(name, partial(self._fire, name, layer)) for name, layer in sites.items()]

    def _fire(self, name: str, layer: int | None, activation: Tensor, hook: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._fire)(name, layer, activation, hook)
        # A Bridge passes wrappers of its hook points, which share their `ctx`.
        owners = (s for s in self._targets if s.watcher.has_point(name, hook.ctx))
        if (target := next(owners, None)) is None:
            raise KappaLensError(
                "These hooks were made before this model was, or for another; call edit.hooks() "
                "again, or use `with edit.applied(model)`."
            )
        target.check()
        if layer is None:
            return self._hooks.on_logits(target, activation)
        return self._hooks.on_residual(target, layer, activation)


def _require_reached(reference: "weakref.ref[_Pairs]", first_point: str) -> None:
    """A pass may start after all of the pairs' layers. That matters only if they are attached."""
    if (pairs := reference()) is None:
        return
    for target in pairs._targets:
        if (call := target.watcher.call) and call.first_layer:
            point = target.watcher.model.hook_dict[first_point]
            attached = (getattr(handle, "user_hook", None) for handle in point.fwd_hooks)
            if any(getattr(hook, "func", None) == pairs._fire for hook in attached):
                pairs._hooks.require_reached(target)


def as_pairs(hooks: EditHooks, model: Any = None, point: str = "resid_post") -> list[Hook]:
    """For that TransformerLens model, or else for any that exists now."""
    if not hooks.layers:
        return []
    if model is not None:
        describe(model := uncompiled(model))  # which refuses any other kind
    return _Pairs(hooks, lens_models() if model is None else [model]).listed(point)


@contextmanager
def attached(hooks: EditHooks, model: Any, target: EditedModel | None = None) -> Iterator[None]:
    """For one `with` block, which leaves every other hook alone."""
    model = uncompiled(model)
    watcher = Watcher.of(model)
    target = target or EditedModel(watcher, hooks.origin)
    target.check(depth=5)
    residuals = {layer: partial(hooks.on_residual, target, layer) for layer in hooks.layers}
    logits = partial(hooks.on_logits, target) if hooks.writes_logits else None
    with ExitStack() as stack:
        if residuals:
            watcher.start()
            stack.callback(watcher.stop)
            watcher.rewinds.append(hooks.follower.tokens_to_refill)
            stack.callback(watcher.rewinds.remove, hooks.follower.tokens_to_refill)
            watcher.checks.append(check := partial(hooks.require_reached, target))
            stack.callback(watcher.checks.remove, check)
            stack.enter_context(_EAGER.held())
            on_model = plain_hooks if is_plain(model) else _lens_hooks
            stack.enter_context(on_model(model, residuals, logits))
        yield
    if hooks.has_acted is False:
        warn(
            "The edit never acted, because no call reached the position in at= or start=.", depth=5
        )


@contextmanager
def _lens_hooks(
    model: Any,
    residuals: Mapping[int, Callable[[Tensor], Tensor]],
    logits: Callable[[Tensor], Tensor] | None,
) -> Iterator[None]:
    functions = {hook_name("resid_post", layer): change for layer, change in residuals.items()}
    functions |= {LOGITS: logits} if logits else {}
    points, handles = model.hook_dict, []
    require_hooks(points, functions)
    try:
        with lock_of(model):
            for name, function in functions.items():
                # Permanent, or some versions' `run_with_cache` would remove it halfway.
                points[name].add_hook(partial(_without_point, function), is_permanent=True)
                handles.append((points[name], points[name].fwd_hooks[-1]))
        yield
    finally:
        with lock_of(model):
            for point, handle in handles:
                handle.hook.remove()
                point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


def _without_point(function: Callable[[Tensor], Tensor], activation: Tensor, hook: Any) -> Tensor:
    return function(activation)


def uncompiled(model: Any) -> Any:
    return model._orig_mod if type(model).__name__ == "OptimizedModule" else model


class _Eager:
    """Switches `torch.compile` off while any block is open. Compiled code would skip new hooks."""

    def __init__(self) -> None:
        self._lock, self._blocks, self._stack = threading.Lock(), 0, ExitStack()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            self._blocks += 1
            if self._blocks == 1:
                self._stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            yield
        finally:
            with self._lock:
                self._blocks -= 1
                if not self._blocks:
                    self._stack.close()


_EAGER = _Eager()
