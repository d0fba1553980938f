"""Keep edits of a user's own classes in a saved study: their data, and never their code."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import isclass, ismemberdescriptor, ismodule, isroutine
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
        attributes: The edit's own. An array is kept as a tensor, a module as its `state_dict`, and
            any other object as a dict of its attributes.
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
        """Keep what can be stored of an edit. `records` are our classes that have a schema."""
        copier = _Copier(records)
        attributes = copier.copy(attributes_of(edit))
        return cls(
            class_name=_name_of(type(edit)),
            attributes=attributes,
            is_whole=copier.is_exact,
            layers=list(map(int, edit.layers)),
            reads=list(map(int, edit.reads)),
            span=edit.span,
            settings=_Copier(records).copy(edit.settings),
            origin=_Copier(records).copy(edit.origin),
        )

    def _restored(self) -> Edit:
        """Rebuild the edit if its class is already defined, so that a file can import nothing."""
        defined = [kind for kind in _subclasses(Edit) if _name_of(kind) == self.class_name]
        if not (defined and self.is_whole):
            return self
        return from_attributes(defined[-1], self.attributes)

    def shift(self, layer: int, residual: Residual, n_options: Counts, state: State) -> Residual:
        fix = "define that class before Study.load, or " if self.is_whole else ""
        raise KappaLensError(
            f"A study keeps only the data of your {self.class_name}; {fix}make the edit again "
            "from this one's attributes."
        )


class _Copier:
    """Copies values into the kinds that a file can hold.

    Attributes:
        is_exact: Whether everything so far will come back as it was.
    """

    def __init__(self, records: tuple[type, ...]) -> None:
        self.is_exact = True
        self._records = records
        self._seen: set[int] = set()  # the helper objects, which may refer to each other

    def copy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value.detach().cpu())
        if value is None or type(value) in (bool, int, float, str, *self._records):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if type(value) is range:
            return list(value)
        if type(value) in (list, tuple):
            return type(value)(map(self.copy, value))
        if isinstance(value, Mapping):
            self.is_exact &= all(isinstance(key, str) for key in value)
            return {str(key): self.copy(item) for key, item in value.items()}
        self.is_exact = False
        return self._data_of(value)

    def _tensor(self, tensor: Tensor) -> Tensor:
        """safetensors holds neither a sparse tensor nor a complex128 one."""
        if tensor.layout is not torch.strided:
            self.is_exact, tensor = False, tensor.to_dense()
        if tensor.dtype is torch.complex128:
            self.is_exact, tensor = False, torch.view_as_real(tensor)
        return tensor

    def _data_of(self, value: Any) -> Any:
        """Return the data in an object of any other class. A function has none."""
        if isinstance(value, torch.nn.Module):
            return self.copy(value.state_dict())
        if isinstance(value, np.ndarray):
            return torch.tensor(value.copy()) if value.dtype.kind in "fib" else value.tolist()
        if isinstance(value, Sequence | set):
            return [self.copy(item) for item in value]
        if isinstance(value, torch.device | torch.dtype):
            return str(value)
        if isroutine(value) or isclass(value) or ismodule(value) or id(value) in self._seen:
            return None
        self._seen.add(id(value))
        return self.copy(attributes_of(value)) or None


def attributes_of(owner: Any) -> dict[str, Any]:
    """Return an object's own attributes, those in `__slots__` included."""
    attributes = dict(getattr(owner, "__dict__", {}))
    for kind in type(owner).__mro__:
        for name, member in vars(kind).items():
            if "__slots__" in vars(kind) and ismemberdescriptor(member) and hasattr(owner, name):
                attributes[name] = getattr(owner, name)
    return attributes


def from_attributes(kind: type[Edit], attributes: Mapping[str, Any]) -> Edit:
    """Make an edit without running any code of its class, which may be frozen or delegate."""
    edit = object.__new__(kind)
    for name, value in attributes.items():
        if ismemberdescriptor(getattr(kind, name, None)):
            object.__setattr__(edit, name, value)  # a slot
        else:
            vars(edit)[name] = value
    return edit


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: Any) -> Iterator[type[Edit]]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
