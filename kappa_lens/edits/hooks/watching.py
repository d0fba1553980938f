"""Watch a user's calls to a model, so that an edit's hooks know what each pass was given.

A hook point sees one activation, and no token ids, mask or cache. PyTorch's own hooks see those
where they enter the model. `generate` has no hook, so it is wrapped to learn its prompt.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import product
from types import MethodType
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn import Module

from kappa_lens.edits.hooks.cache_memory import CACHE_ARGUMENTS, CacheMemory, cache_among, length_of
from kappa_lens.edits.hooks.calls import Call, Generation
from kappa_lens.edits.hooks.hugging_face import decoder_of
from kappa_lens.utils.adapters import is_lens_model, positions_in
from kappa_lens.utils.errors import KappaLensError
from kappa_lens.utils.patches import TemporaryPatches, lock_of

_ROOTS: weakref.WeakKeyDictionary[Module, "Watcher"] = weakref.WeakKeyDictionary()
_PARTS: weakref.WeakKeyDictionary[Module, "Watcher"] = weakref.WeakKeyDictionary()


class _Thread(threading.local):
    """What one thread is doing with a watched model."""

    call: Call | None = None
    generation: Generation | None = None
    root_arguments: dict[str, Any] | None = None  # from the model's entry to its decoder's
    is_refilling = False
    last_block = -1
    embedded: list[Tensor] | None = None


class _Unwatched(threading.local):
    """Whether this thread is running a copy of a watched model.

    A copy keeps the edit's hooks, which must not take the original's last pass for their own.
    """

    is_running = False


_UNWATCHED = _Unwatched()


class Watcher:
    """Records the calls to one model for all the edits on it, without keeping it alive.

    Attributes:
        checks: Each may refuse a pass that starts late, and so may skip every hook.
        rewinds: Each says how many of a cache's last tokens must be fed again before a pass.
    """

    def __init__(self, model: Module) -> None:
        self._model = weakref.ref(model)
        self._thread = _Thread()
        self._users = 0
        self._hooks = TemporaryPatches()
        self._wrapped: list[tuple[weakref.ref[Module], str, Any]] = []
        self._points: dict[str, weakref.ref[Module]] = {}
        self.checks: list[Callable[[], None]] = []
        self.rewinds: list[Callable[[Call], Int[Tensor, "row count"] | None]] = []

    @staticmethod
    def of(model: Module) -> "Watcher":
        if not isinstance(model, Module):
            raise KappaLensError(
                f"Expected a model, not {type(model).__name__}; load one with kl.load_model(name)."
            )
        return _ROOTS.setdefault(model, Watcher(model))

    @property
    def model(self) -> Any:
        return self._model()

    @property
    def call(self) -> Call | None:
        """The pass that this thread is in."""
        return None if _UNWATCHED.is_running else self._thread.call

    def has_point(self, name: str, context: dict[str, Any]) -> bool:
        """Tell whether the hook point of that name and `ctx` is this model's."""
        if name not in self._points and name in getattr(self.model, "hook_dict", ()):
            self._points[name] = weakref.ref(self.model.hook_dict[name])
        return name in self._points and getattr(self._points[name](), "ctx", None) is context

    def start(self) -> None:
        """Attach to the model, unless another edit has done so. Pair each call with `stop`."""
        with lock_of(self.model):
            self._users += 1
            if self._users == 1:
                self._attach(self.model)

    def stop(self) -> None:
        self._users -= 1
        if self._users:
            return
        self._hooks.end()
        for reference, name, own in self._wrapped:
            if (owner := reference()) is not None:
                vars(owner).pop(name, None)
                vars(owner).update({name: own} if own else {})
        self._hooks = TemporaryPatches()
        self._wrapped = []
        self._points = {}
        self._thread = _Thread()

    def _attach(self, model: Any) -> None:
        inner = getattr(model, "original_model", model) if is_lens_model(model) else model
        if inner is model and is_lens_model(model):  # a HookedTransformer
            self._before(model.embed, _enter_embedding)
            for block in model.blocks:
                self._before(block, _enter_block)
        else:
            decoder = decoder_of(inner)
            if decoder is not inner:
                self._before(inner, _enter_model)
            self._before(decoder, _enter_decoder)
            self._hooks.hold(decoder.register_forward_hook(_leave_decoder))
        for owner, wrapper in product({model, inner}, (generate, generate_stream)):
            name = wrapper.__name__
            if hasattr(type(owner), name):
                own = vars(owner).get(name)
                is_ours = getattr(own, "__func__", None) is wrapper  # as a copied model's may be
                self._wrapped.append((weakref.ref(owner), name, None if is_ours else own))
                _PARTS[owner] = self
                vars(owner)[name] = MethodType(wrapper, owner)

    def _before(self, module: Module, hook: Callable[..., None]) -> None:
        _PARTS[module] = self
        self._hooks.hold(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _open(self, tokens: Int[Tensor, "row new"] | None, mask: Any, cache: Any) -> Call:
        """Begin a new pass in this thread."""
        past, memory = CacheMemory.recall(cache)
        is_padding_mask = isinstance(mask, Tensor) and mask.ndim == 2
        self._thread.call = Call(
            tokens=tokens,
            mask=mask if is_padding_mask else None,
            past=1 if past is None else past,
            memory=memory,
            generation=self._thread.generation,
            knows_past=past is not None,
            is_refill=self._thread.is_refilling,
        )
        return self._thread.call

    def _check(self) -> None:
        for check in list(self.checks):
            check()

    def enter_model(self, model: Module, arguments: dict[str, Any]) -> None:
        self._thread.root_arguments = arguments

    def enter_decoder(self, decoder: Module, arguments: dict[str, Any]) -> None:
        """Begin a pass of a Bridge or a plain model, first undoing any misplaced edit."""
        outer = self._thread.root_arguments or {}
        self._thread.root_arguments = None
        # A multimodal model embeds the tokens itself.
        tokens, embedded = arguments.get("input_ids"), arguments.get("inputs_embeds")
        if embedded is not None and (given := outer.get("input_ids")) is not None:
            tokens = given if given.shape == embedded.shape[:2] else None
        caches = {name: arguments.get(name) for name in CACHE_ARGUMENTS}
        name = next((name for name, cache in caches.items() if cache is not None), "")
        call = self._open(tokens, arguments.get("attention_mask"), caches.get(name))
        if isinstance(kept := outer.get("logits_to_keep"), Tensor):
            call.kept = kept
        if tokens is None and is_lens_model(self.model):
            # A Bridge runs the blocks before `start_at_layer` too, and drops what they give.
            starts = (getattr(block, "_start_at_layer_idx", None) for block in self.model.blocks)
            call.first_layer = next(filter(None, starts), 0)
            self._check()
        if call.is_refill:
            return
        for rewind in self.rewinds:
            if (again := rewind(call)) is not None:
                self._refill(decoder, call, name, arguments, again)

    def _refill(
        self, decoder: Module, call: Call, name: str, arguments: dict[str, Any], tokens: Tensor
    ) -> None:
        """Drop the cache's last `tokens`, and compute them again."""
        cache, count, like = arguments[name], tokens.shape[1], call.tokens
        assert like is not None
        try:
            cache.crop(-count)
        except (AttributeError, RuntimeError):  # a recurrent state, which the edit then refuses
            return
        inputs = {"input_ids": tokens.to(like), name: cache, "use_cache": True}
        if call.mask is not None:
            inputs["attention_mask"] = mask = call.mask[:, : call.past]
            if arguments.get("position_ids") is not None:
                inputs["position_ids"] = positions_in(mask, count)
        self._thread.is_refilling = True
        try:
            decoder(**inputs)
        finally:
            self._thread.is_refilling = False
            self._thread.call = call
        call.memory = CacheMemory.recall(cache)[1]

    def leave_decoder(self, output: Any) -> None:
        call, cache = self.call, cache_among(output)
        if call and call.plans and cache is not None:
            call.memory.keep_with(cache, length_of(cache))

    def enter_embedding(self, tokens: Tensor) -> None:
        """Note the tokens that a `HookedTransformer` embeds.

        Its `generate` embeds each token once, and then passes only the embeddings.
        """
        thread = self._thread
        earlier = thread.embedded if thread.generation and thread.embedded else []
        earlier.append(tokens)
        thread.embedded = earlier
        thread.last_block = self.model.cfg.n_layers

    def enter_block(self, block: Any, arguments: dict[str, Any]) -> None:
        """Begin a pass of a `HookedTransformer`, if this is the first block to run."""
        thread, layer = self._thread, list(self.model.blocks).index(block)
        follows = layer == thread.last_block + 1
        thread.last_block = layer
        if layer and follows and thread.call:
            return
        shape, tokens = arguments["resid_pre"].shape[:2], None
        if not layer and (embedded := thread.embedded):
            is_whole = embedded[-1].shape[-1] >= shape[1]
            tokens = embedded[-1] if is_whole else torch.cat(embedded, dim=1)
            tokens = tokens if tokens.shape == shape else None
        if not thread.generation:
            thread.embedded = None
        entry = arguments.get("past_kv_cache_entry")
        call = self._open(tokens, arguments.get("attention_mask"), entry)
        call.first_layer = layer
        self._check()
        if entry is not None:
            call.memory.keep_with(entry, None)

    @contextmanager
    def generating(self, generation: Generation) -> Iterator[None]:
        """Treat the passes in this block as one generation."""
        thread = self._thread
        if thread.generation:  # such as a model that drafts for itself
            yield
            return
        thread.generation, thread.embedded = generation, None
        try:
            yield
        finally:
            thread.generation = thread.embedded = None

    def own_method(self, owner: Module, name: str) -> Any:
        """Return the method that was set on the instance before ours, if any."""
        return next((own for of, n, own in self._wrapped if of() is owner and n == name), None)


# These are plain functions, so that a copy of the model does not report to the original's watcher.
def _enter_model(module: Module, arguments: Any, keywords: Any = None) -> None:
    _report(module, Watcher.enter_model, module, _named(module, arguments, keywords))


def _enter_decoder(module: Module, arguments: Any, keywords: Any = None) -> None:
    _report(module, Watcher.enter_decoder, module, _named(module, arguments, keywords))


def _leave_decoder(module: Module, arguments: Any, output: Any) -> None:
    _report(module, Watcher.leave_decoder, output)


def _enter_embedding(module: Module, arguments: Any, keywords: Any = None) -> None:
    tokens = arguments[0] if arguments else next(iter(keywords.values()))
    _report(module, Watcher.enter_embedding, tokens)


def _enter_block(module: Module, arguments: Any, keywords: Any = None) -> None:
    named = dict(keywords or {}, **({"resid_pre": arguments[0]} if arguments else {}))
    _report(module, Watcher.enter_block, module, named)


def _report(module: Module, event: Callable[..., None], *details: Any) -> None:
    if torch.compiler.is_compiling():
        torch.compiler.disable(_report)(module, event, *details)
        return
    watcher = _PARTS.get(module)
    _UNWATCHED.is_running = watcher is None
    if watcher is not None:
        event(watcher, *details)


def _named(module: Module, arguments: Any, keywords: Any) -> dict[str, Any]:
    names = list(inspect.signature(module.forward).parameters) if arguments else []
    return dict(zip(names, arguments, strict=False)) | (keywords or {})


def generate(model: Any, *arguments: Any, **keywords: Any) -> Any:
    """Call the model's own `generate`, and tell the watcher where the prompt ends."""
    generation = Generation() if is_lens_model(model) else _prompt_of(model, arguments, keywords)
    with _generating(model, generation):
        return _unwrapped(model, "generate")(*arguments, **keywords)


def generate_stream(model: Any, *arguments: Any, **keywords: Any) -> Iterator[Any]:
    """Wrap `generate_stream` a piece at a time, since the caller may run the model in between."""
    pieces = _unwrapped(model, "generate_stream")(*arguments, **keywords)
    generation = Generation()
    while True:
        with _generating(model, generation):
            piece = next(pieces, None)
        if piece is None:
            return
        yield piece


def _generating(model: Module, generation: Generation) -> AbstractContextManager[None]:
    watcher = _PARTS.get(model)
    return watcher.generating(generation) if watcher else nullcontext()


def _unwrapped(model: Module, name: str) -> Any:
    watcher = _PARTS.get(model)
    own = watcher.own_method(model, name) if watcher else None
    return own or MethodType(getattr(type(model), name), model)


def _prompt_of(model: Any, arguments: Any, keywords: dict[str, Any]) -> Generation:
    """Read the prompt from the arguments of Hugging Face's `generate`.

    The passes cannot show it, since it may come in chunks, after a cache, or together with drafted
    tokens.
    """
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        return Generation()  # virtual tokens come first, so only the first pass can tell
    tokens = arguments[0] if arguments else keywords.get("inputs", keywords.get("input_ids"))
    mask, embedded = keywords.get("attention_mask"), keywords.get("inputs_embeds")
    whole = next((given for given in (mask, embedded, tokens) if given is not None), None)
    length = None if whole is None else whole.shape[1]
    is_whole = tokens is not None and tokens.shape[1] == length
    return Generation(tokens if is_whole else None, length)
