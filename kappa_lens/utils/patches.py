"""Change a user's model for one pass, in one thread, and restore it afterwards."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from kappa_lens.utils.errors import KappaLensError

# These wire up hooks and patches for themselves, some at a model's first call.
_LIBRARIES = ("transformers.", "transformer_lens.model_bridge.")
WATCHERS = "kappa_lens.edits.hooks.watching"  # whose hooks change nothing
_LOCKS: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()


def lock_of(model: Any) -> threading.RLock:
    """Return the lock that is held during our passes, and to attach or remove an edit."""
    return _LOCKS.setdefault(model, threading.RLock())


def attachments(modules: Sequence[Module]) -> list[Any]:
    """List the hooks and patched methods on those modules, so that a change can be noticed."""
    patches = [vars(module)["forward"] for module in modules if "forward" in vars(module)]
    # By where it was written, since `functools.wraps` copies `__module__`.
    homes = [getattr(patch, "__globals__", {}).get("__name__", "") for patch in patches]
    users = [p for p, home in zip(patches, homes, strict=True) if not home.startswith(_LIBRARIES)]
    return [key for _, key in _hooks(modules)] + users


def pytorch_hooks(modules: Sequence[Module]) -> list[tuple[dict[int, Any], int]]:
    """Find a user's hooks that TransformerLens did not attach, each as a table and its key."""
    return [
        (table, key)
        for table, key in _hooks(modules)
        if getattr(table[key], "__module__", None) != "transformer_lens.hook_points"
    ]


def _hooks(modules: Sequence[Module]) -> Iterator[tuple[dict[int, Any], int]]:
    for module in modules:
        for table in (module._forward_hooks, module._forward_pre_hooks):
            for key, function in list(table.items()) if table else ():
                home = getattr(function, "__module__", None) or ""
                if not home.startswith((*_LIBRARIES, WATCHERS)):
                    yield table, key


class TemporaryPatches:
    """A set of changes to undo. Ending it twice is safe, since Ctrl-C may cut an end short."""

    def __init__(self) -> None:
        self.undo: list[Callable[[], Any]] = []
        self._thread, self._was_shared = threading.get_ident(), False
        self._first_hook = RemovableHandle.next_id

    def set(self, attributes: dict[Any, Any], name: str | int, value: Any) -> None:
        """Set an entry until the end.

        For a module's attribute pass `vars(module)`, because a Bridge hands `setattr` on to the
        module that it wraps.
        """
        if name in attributes:
            self.undo.append(partial(attributes.__setitem__, name, attributes[name]))
        else:
            self.undo.append(partial(attributes.pop, name, None))
        attributes[name] = value

    def hold(self, handle: RemovableHandle) -> None:
        """Remove this hook at the end."""
        self.undo.append(handle.remove)

    def watch(self, modules: Iterable[Module]) -> None:
        """Refuse any pass that another thread makes through these modules, and ours with it."""
        for module in modules:
            self.hold(module.register_forward_pre_hook(self.require_alone, prepend=True))

    def require_alone(self, *_: Any) -> None:
        if self._was_shared or threading.get_ident() != self._thread:
            self._was_shared = True
            raise KappaLensError(
                "Another thread ran this model while kappa_lens was running it; let one finish "
                "first, or give each thread a model of its own."
            )

    def end(self) -> None:
        for step in reversed(self.undo):
            step()

    def remove_new_hooks(self, modules: Sequence[Module]) -> None:
        """Remove every hook that was added since these patches began.

        Ctrl-C can land after TransformerLens has added a hook, but before it has noted that.
        """
        for table, key in _hooks(modules):
            if key >= self._first_hook:
                del table[key]
        for module in modules:
            if handles := vars(module).get("fwd_hooks"):
                handles[:] = [handle for handle in handles if handle.hook.id < self._first_hook]
