"""Edits of the user's own classes, in a saved study. Their data is stored, and never their code."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kappa_lens.edits.base import Counts, Edit, Residual, State
from kappa_lens.utils.errors import KappaLensError


@dataclass(frozen=True, eq=False)
class StoredEdit(Edit):
    """What a saved study keeps of an edit of your own class. It cannot be applied.

    `Study.load` gives back the edit itself if its class is defined and it `is_whole`.

    Attributes:
        class_name: With its module.
        attributes: The edit's own. An array is kept as a tensor, and a module as its `state_dict`.
        is_whole: Whether every attribute is kept as it was. A function, say, is not.
    """

    class_name: str
    attributes: Mapping[str, Any] = field(repr=False)
    is_whole: bool
    layers: Sequence[int] = ()
    reads: Sequence[int] = ()
    span: int = 1
    settings: Mapping[str, Any] = field(default_factory=dict)
    origin: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def _of(cls, edit: Edit, records: tuple[type, ...]) -> "StoredEdit":
        """`records` are the classes of ours that a study can store."""
        changed: list[Any] = []
        attributes = _storable(vars(edit), records, changed)
        settings, origin = (_storable(part, records, []) for part in (edit.settings, edit.origin))
        place = list(map(int, edit.layers)), list(map(int, edit.reads)), edit.span
        return cls(_name_of(type(edit)), attributes, not changed, *place, settings, origin)

    def _restored(self) -> Edit:
        """Among the classes that are already defined, so that a file can import nothing."""
        defined = [kind for kind in _subclasses(Edit) if _name_of(kind) == self.class_name]
        if not (defined and self.is_whole):
            return self
        edit = object.__new__(defined[-1])
        vars(edit).update(self.attributes)
        return edit

    def shift(self, layer: int, residual: Residual, n_options: Counts, state: State) -> Residual:
        fix = "define that class before Study.load, or " if self.is_whole else ""
        raise KappaLensError(
            f"A study keeps only the data of your {self.class_name}; {fix}make the edit again "
            "from this one's attributes."
        )


def _storable(value: Any, records: tuple[type, ...], changed: list[Any]) -> Any:
    """Whatever does not come back as it was joins `changed`."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if value is None or type(value) in (bool, int, float, str, *records):
        return value
    if type(value) in (list, tuple):
        return type(value)(_storable(item, records, changed) for item in value)
    if isinstance(value, Mapping):
        changed += [key for key in value if not isinstance(key, str)]
        return {str(key): _storable(item, records, changed) for key, item in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    changed.append(value)
    if isinstance(value, torch.nn.Module):
        return _storable(value.state_dict(), records, changed)
    if isinstance(value, np.ndarray):
        return torch.tensor(value.copy()) if value.dtype.kind in "fib" else value.tolist()
    if isinstance(value, Sequence | set):
        return [_storable(item, records, changed) for item in value]
    return (
        _storable(vars(value), records, changed) if hasattr(value, "__dataclass_fields__") else None
    )


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: Any) -> Iterator[type[Edit]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
