"""Values as JSON, for the calls between the judge and a student's code.

Unpacking makes only numbers, text, containers, arrays and the course's own records, so nothing that arrives from a
student has behaviour of theirs: an object that claims to equal everything stays where it is.
"""

import base64
import builtins
import pickle
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from numbers import Integral, Real
from random import Random
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch

_SCALARS = (type(None), bool, int, float, str)
_AS_TEXT = {kind.__name__: kind for kind in (complex, Decimal, Fraction)}
_FIXED = {kind.__name__: kind for kind in (torch.Size, tuple, frozenset)}
_CHANGEABLE = {kind.__name__: kind for kind in (list, set, deque, Counter, OrderedDict, dict)}
_PLAIN = _AS_TEXT | _FIXED | _CHANGEABLE
_MODELS = ("errors", "provenance", "specs", "fabric", "collectives", "inference", "training", "design", "runtime")


class ChannelEnd(Protocol):
    """What a packer needs of its end of the channel."""

    is_judge: bool
    names: dict[str, Any]  # of the notebook or the test that runs there

    def refer_to(self, value: object) -> list[Any]: ...
    def referred_to(self, reference: list[Any]) -> Any: ...


class Packer:
    """For one call and its reply. Both ends list what can change in the same order, so an object keeps its identity."""

    def __init__(self, end: ChannelEnd) -> None:
        self._end = end
        self.listed: list[Any] = []
        self._places: dict[int, int] = {}
        self._owners: dict[int | None, int] = {}  # the arrays and tensors that fill their memory, by its address

    def keep_first(self, count: int) -> None:
        for value in self.listed[count:]:
            self._places.pop(id(value), None)
        del self.listed[count:]
        self._owners = {address: place for address, place in self._owners.items() if place < count}

    def pack(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) in self._places:
            return ["again", self._places[id(value)]]
        if isinstance(value, np.ndarray | np.generic | torch.Tensor):
            return self._pack_array(value)
        kind = type(value)
        if isinstance(value, Enum):
            return ["member", kind.__module__, kind.__name__, value.name, self.pack(value.value)]
        is_record = is_dataclass(kind) or (isinstance(value, tuple) and hasattr(kind, "_fields"))
        # The course's own objects are copied out whole, and only their fields come back.
        if is_record and (kind.__module__ == "__main__" or not self._end.is_judge):
            parts = self.pack(tuple(_fields(value).items()))
            self._list(value)
            whole = None if isinstance(value, tuple) else self._end.refer_to(value)
            return ["record", kind.__module__, kind.__name__, parts, whole]
        if isinstance(value, defaultdict):
            default = self.pack(value.default_factory)
            return ["defaultdict", default, *map(self.pack, self._list(value).items())]
        if isinstance(value, deque) and value.maxlen is not None:
            packed = ["bounded", value.maxlen, self.pack(tuple(value))]
            self._list(value)
            return packed
        for name, plain in _PLAIN.items() if not is_record else ():
            if isinstance(value, Mapping if plain is dict else plain):
                if name in _AS_TEXT:
                    return [name, str(value)]
                if name in _CHANGEABLE:
                    self._list(value)
                items: Any = value.items() if isinstance(value, Mapping) else value
                return [name, *map(self.pack, items)]
        return self._pack_other(value)

    def _pack_array(self, value: Any) -> list[Any]:
        if (view := self._as_view(value)) is not None:
            packed = view
        elif isinstance(value, torch.Tensor):
            traits = [value.requires_grad, isinstance(value, torch.nn.Parameter), list(value.stride())]
            packed = ["tensor", self.pack(value.dtype), list(value.shape), _text(_bytes(value)), *traits]
        elif value.dtype.hasobject:
            packed = ["objects", list(value.shape), self.pack(tuple(value.flat))]
        else:
            packed = ["array", value.dtype.str, list(value.shape), _text(_bytes(value)), np.isscalar(value)]
        self._list(value)
        return packed

    def _as_view(self, value: Any) -> list[Any] | None:
        """A test may ask whether a result is a copy of its input, so a view must arrive as a view."""
        if (place := self._owners.get(_memory_of(value))) is None or str(self.listed[place].dtype) != str(value.dtype):
            return None
        if isinstance(value, torch.Tensor):
            view = ["view", place, list(value.shape), list(value.stride()), value.storage_offset()]
            return None if value.requires_grad else view
        offset = value.ctypes.data - self.listed[place].ctypes.data
        return ["view", place, list(value.shape), list(value.strides), offset]

    def _pack_other(self, value: Any) -> Any:
        if isinstance(value, str | Real):
            return str(value) if isinstance(value, str) else int(value) if isinstance(value, Integral) else float(value)
        if isinstance(value, bytes):
            return ["bytes", _text(value)]
        if isinstance(value, range | slice):
            return [type(value).__name__, *map(self.pack, (value.start, value.stop, value.step))]
        if isinstance(value, torch.dtype):
            return ["dtype", str(value).removeprefix("torch.")]
        if type(value).__name__ in ("dict_keys", "dict_items"):
            return [type(value).__name__, self.pack(tuple(value))]
        # A function of the judge's may hold the secret of an exercise, so it stays there and is called from afar.
        stays = isinstance(value, Iterator | SimpleNamespace) or callable(value)
        if self._end.is_judge and (not stays or isinstance(value, type | torch.nn.Module)):
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                packed = ["copy", _text(pickle.dumps(value))]
                self._list(value)
                return packed
        return ["reference", self._end.refer_to(value)]

    def unpack(self, packed: Any) -> Any:
        if type(packed) in _SCALARS:
            return packed
        match packed:
            case ["again", int(place)]:
                return self.listed[place]
            case [name, str(text)] if name in _AS_TEXT:
                return _AS_TEXT[name](text)
            case [name, *items] if name in _FIXED:
                return _FIXED[name](map(self.unpack, items))
            case [name, *items] if name in _CHANGEABLE:
                container = self._list(_CHANGEABLE[name]())
                refill(container, tuple(map(self.unpack, items)))
                return container
            case ["array", str(dtype), shape, data, is_scalar]:
                array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
                return self._list(array[()] if is_scalar else array)
            case ["objects", shape, items]:
                return self._list(np.fromiter(self.unpack(items), object).reshape(shape))
            case ["tensor", dtype, shape, data, bool(needs_gradient), is_parameter, strides]:
                raw = torch.empty(len(content := base64.b64decode(data)), dtype=torch.uint8)
                raw.numpy()[:] = np.frombuffer(content, np.uint8)
                values = raw.view(self.unpack(dtype)).reshape(shape)
                tensor = values.new_empty_strided(shape, strides) if all(strides) else torch.empty_like(values)
                tensor.copy_(values).requires_grad_(needs_gradient)
                return self._list(torch.nn.Parameter(tensor, needs_gradient) if is_parameter else tensor)
            case ["view", int(place), shape, strides, int(offset)]:
                if isinstance(whole := self.listed[place], torch.Tensor):
                    return self._list(whole.detach().as_strided(shape, strides, offset))
                if type(whole) is np.ndarray and not whole.dtype.hasobject:
                    return self._list(np.ndarray(shape, whole.dtype, whole, offset, strides))
            case ["dtype", str(name)] if isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype
            case ["defaultdict", default, *items]:
                container = self._list(defaultdict(self.unpack(default)))
                refill(container, tuple(map(self.unpack, items)))
                return container
            case ["bounded", int(most), items]:
                return self._list(deque(self.unpack(items), most))
            case ["dict_keys", keys]:
                return dict.fromkeys(self.unpack(keys)).keys()
            case ["dict_items", items]:
                return dict(self.unpack(items)).items()
            case ["bytes", data]:
                return base64.b64decode(data)
            case ["range" | "slice" as name, *ends]:
                return vars(builtins)[name](*map(self.unpack, ends))
            case ["member", str(module), str(name), str(member), value]:
                kind, plain = known_class(module, name, self._end.names), self.unpack(value)
                return kind[member] if kind and issubclass(kind, Enum) else plain
            case ["record", str(module), str(name), parts, whole]:
                return self._list(self._record(module, name, dict(self.unpack(parts)), whole))
            case ["copy", data] if not self._end.is_judge:
                return self._list(pickle.loads(base64.b64decode(data)))
            case ["reference", reference]:
                return self._end.referred_to(reference)
        raise ValueError("this is not plain data")

    def _record(self, module: str, name: str, parts: dict[str, Any], whole: list[Any] | None) -> Any:
        kind = known_class(module, name, self._end.names)
        if kind and (is_dataclass(kind) or hasattr(kind, "_fields")):
            with suppress(TypeError):
                return kind(**parts)
        return self._end.referred_to(whole) if whole else namedtuple("Record", parts, rename=True)(*parts.values())

    def _list(self, value: Any) -> Any:
        self._places[id(value)] = len(self.listed)
        if _fills_its_memory(value) and (address := _memory_of(value)):
            self._owners.setdefault(address, len(self.listed))
        self.listed.append(value)
        return value


def known_class(module: str, name: str, names: Mapping[str, Any]) -> type | None:
    """This end's own class of that name: Python's, one of the course's models, or one that the lab defines."""
    homes = {"builtins": vars(builtins), "__main__": names}
    if module.startswith(tuple(f"coursekit.{layer}" for layer in _MODELS)) and module in sys.modules:
        homes[module] = vars(sys.modules[module])
    found = homes.get(module, {}).get(name)
    return found if isinstance(found, type) and found.__module__ == module else None


def contents(value: Any) -> Any:
    """What a function may have changed in an argument, for `refill` to put into the caller's own."""
    match value:
        case dict():
            return tuple(value.items())
        case list() | set() | deque():
            return tuple(value)
        case np.ndarray():
            return value.copy()
        case torch.Tensor():
            return value.detach().clone(), value.grad if value.is_leaf else None
        case torch.nn.Module():
            return value.training, tuple((name, weight, weight.grad) for name, weight in value.named_parameters())
        case np.random.Generator():
            return value.bit_generator.state
        case torch.Generator():
            return value.get_state()
        case Random():
            return value.getstate()
    return _fields(value) if _is_changeable_record(value) else None


def fingerprint(value: Any) -> int | None:
    """Of an array or a tensor with no gradient, which need not be sent back unless this changes."""
    is_plain = isinstance(value, np.ndarray) and not value.dtype.hasobject
    return hash(_bytes(value)) if is_plain or (isinstance(value, torch.Tensor) and not value.requires_grad) else None


def refill(value: Any, new: Any) -> None:
    if new is None:
        return
    match value:
        case dict() | set():
            value.clear()
            value.update(dict(new) if isinstance(value, dict) else new)
        case list() | deque():
            value.clear()
            value.extend(new)
        case np.ndarray() if value.flags.writeable:
            value[...] = new
        case torch.Tensor():
            if not torch.equal(value, new[0]):
                value.data.copy_(new[0])
            if value.is_leaf:
                value.grad = new[1]
        case torch.nn.Module():
            if new[0] != value.training:
                value.train(new[0])
            _refill_module(value, {name: (weight, gradient) for name, weight, gradient in new[1]})
        case np.random.Generator():
            value.bit_generator.state = new
        case torch.Generator():
            value.set_state(new)
        case Random():
            value.setstate(new)
        case _ if _is_changeable_record(value):
            for name in _fields(value):
                setattr(value, name, new[name])


def _refill_module(module: torch.nn.Module, weights: Mapping[str, Any]) -> None:
    for name, old in list(module.named_parameters()):
        if name in weights:
            weight, gradient = weights[name]
            old.data, old.requires_grad, old.grad = weight.data, weight.requires_grad, gradient
        else:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, None)


def _fields(record: Any) -> dict[str, Any]:
    names = [field.name for field in fields(record) if field.init] if is_dataclass(record) else record._fields
    return {name: getattr(record, name) for name in names}


def _is_changeable_record(value: Any) -> bool:
    return is_dataclass(type(value)) and not value.__dataclass_params__.frozen


def _memory_of(value: Any) -> int | None:
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().data_ptr()
    whole = value.base if isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray) else value
    is_own = isinstance(whole, np.ndarray) and whole.flags.owndata and not whole.dtype.hasobject
    return whole.ctypes.data if is_own else None


def _fills_its_memory(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_contiguous() and value.nbytes == value.untyped_storage().nbytes()
    is_dense = isinstance(value, np.ndarray) and value.flags.c_contiguous
    return is_dense and (value.base is None or value.nbytes == getattr(value.base, "nbytes", None))


def _bytes(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return bytes(array.tobytes())


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
