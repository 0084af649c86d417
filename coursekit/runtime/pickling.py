"""Pickling a function for the ranks, and their results for the caller."""

import io
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from coursekit.errors import InputError
from coursekit.runtime.errors import is_library

# cloudpickle has one list, for all threads, of the modules to send whole.
_registry_lock = threading.Lock()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Moves tensors to the CPU, however deeply they are nested, so that loading them never starts CUDA."""

    keeps_requires_grad = True

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and not value.is_meta:
            # Pickle would send the whole of a gigabyte buffer for a slice of it.
            is_slice = value.layout is torch.strided and value.untyped_storage().nbytes() > value.nbytes
            moved = value.detach().to("cpu", copy=is_slice)
            moved.requires_grad_(self.keeps_requires_grad and value.requires_grad)
            return moved.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(value, CodeType):
            return _code_from_file, (*self.dispatch_table[CodeType](value), value.co_filename)
        return super().reducer_override(value)


def _code_from_file(build: Callable[..., CodeType], parts: Sequence[Any], file: str) -> CodeType:
    """Recent cloudpickle drops the file name, without which an error could not be traced to its cell."""
    return build(*parts).replace(co_filename=file)


class _FunctionPickler(_Pickler):
    """Also sends, whole, any module of the caller's that the ranks could not import, and notes the classes sent."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: list[type] = []
        self.sent_whole: list[ModuleType] = []
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType | FunctionType | type):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if name not in self._seen:
                self._seen.add(name)
                if (module := sys.modules.get(name)) and not _importable(module):
                    cloudpickle.register_pickle_by_value(module)
                    self.sent_whole.append(module)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes.append(value)
        return reduced


def _importable(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if not file or is_library(file) or module.__name__.partition(".")[0] == "coursekit":
        return True
    parts, spec, path = module.__name__.split("."), None, None
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        try:
            spec = next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)), None)
        except (KeyError, AttributeError, ImportError):  # a parent package that exists in name only
            return False
        if spec is None:
            return False
        path = list(spec.submodule_search_locations or [])
    return spec is not None and spec.origin == file


def pack_call(function: Callable[..., Any], args: Sequence[Any]) -> tuple[bytes, list[type]]:
    """The pickled call, and the classes that travel in it by value."""
    with _registry_lock:
        return _pack_call(function, args)


def _pack_call(function: Callable[..., Any], args: Sequence[Any]) -> tuple[bytes, list[type]]:
    file = io.BytesIO()
    pickler = _FunctionPickler(file)
    try:
        pickler.dump((function, args))
        pickler.dump(list(pickler.classes))
    except Exception as error:
        raise InputError(
            f"{_culprit(function, args)} cannot be sent to the ranks: {error}. "
            "Make such objects inside the function, or pass only the plain values that it needs."
        ) from None
    finally:
        for module in pickler.sent_whole:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue(), pickler.classes


def _culprit(function: Callable[..., Any], args: Sequence[Any]) -> str:
    name = getattr(function, "__name__", "the function")
    suspects = {f"argument {position} after the rank": value for position, value in enumerate(args, 1)}
    if isinstance(function, FunctionType):
        code = function.__code__
        used = {key: function.__globals__[key] for key in code.co_names if key in function.__globals__}
        used |= dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        suspects |= {f"`{key}`, which {name} uses,": value for key, value in used.items()}
    for description, value in suspects.items():
        try:
            cloudpickle.dumps(value)
        except Exception:
            return description
    return f"something that {name} uses"


def unpack_call(payload: bytes) -> tuple[Callable[..., Any], Sequence[Any], list[type]]:
    unpickler = pickle.Unpickler(io.BytesIO(payload))
    function, args = unpickler.load()
    return function, args, unpickler.load()


def _callers_class(index: int) -> type:
    """A name for `unpack_result` to replace."""
    raise pickle.UnpicklingError("a rank's result must be loaded with unpack_result")


class _ResultPickler(_Pickler):
    """The caller's own classes go back as references: loading a copy would overwrite their methods."""

    keeps_requires_grad = False

    def __init__(self, file: io.BytesIO, classes: Sequence[type]) -> None:
        super().__init__(file)
        self._indices = {id(known): index for index, known in enumerate(classes)}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._indices:
            return _callers_class, (self._indices[id(value)],)
        return super().reducer_override(value)


class _ResultUnpickler(pickle.Unpickler):
    classes: Sequence[type] = ()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.classes.__getitem__ if found is _callers_class else found


def pack_result(value: Any, classes: Sequence[type]) -> bytes:
    file = io.BytesIO()
    _ResultPickler(file, classes).dump(value)
    return file.getvalue()


def unpack_result(data: bytes, classes: Sequence[type]) -> Any:
    unpickler = _ResultUnpickler(io.BytesIO(data))
    unpickler.classes = classes
    return unpickler.load()
