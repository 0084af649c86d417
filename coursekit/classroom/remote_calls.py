"""Calls between the judge and the worker, which runs a student's code. Only JSON crosses."""

import io
import json
import operator
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from functools import lru_cache
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

from coursekit.classroom.serialisation import Packer, contents, fingerprint, known_class, refill
from coursekit.exercises.harness import where_raised
from coursekit.runtime import RunError
from coursekit.units import MiB, format_size

MOST_BYTES = 64 * MiB  # of one call or reply
DISTURBED = "Your code disturbed the process that was running it."
_ENDED = "Your code ended the process that was running it."
_MOST_PRINTED = 100_000

# No comparison, truth or arithmetic: what those say of a student's object would be the student's own word.
_METHODS = ("call", "iter", "next", "len", "getitem", "setitem", "enter", "exit", "instancecheck", "str")
_RUN_ERROR_FIELDS = ("rank", "error_type", "error_message", "where", "starved", "stuck", "returned")


class ChannelBroken(BaseException):
    """Not an Exception, so that a test which expects an error cannot take this for one."""


class Remote:
    """An object that stays at the other end. It can be called, looped over and asked for its attributes."""

    _channel: "Channel"
    _number: int

    def __getattr__(self, name: str) -> Any:
        # numpy would take an __array_interface__ for an address in this process.
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return self._channel.ask("getattr", self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._channel.ask("setattr", self, name, value)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def __reduce__(self) -> str:
        raise TypeError(f"a {type(self).__name__} from a student's code or from a test cannot be copied")


class Channel:
    """One end. While it waits for a reply it serves the other's calls, so an answer can call what it was handed."""

    def __init__(self, connection: Connection, services: Mapping[str, Callable[..., Any]] | None = None) -> None:
        """The student's end offers `services`. The judge's has none."""
        self.is_judge = services is None
        self.names: dict[str, Any] = {}
        self.fault = ""  # why the channel broke
        self._connection = connection
        self._services: dict[str, Callable[..., Any]] = {
            "method": _call_method,
            "getattr": _public_attribute,
            "setattr": _set_public,
        }
        if services is not None:
            self._services |= {"getattr": getattr, "setattr": setattr, **services}
        self._kept: dict[int, Any] = {}
        self._remotes: dict[int, Remote] = {}

    def ask(self, service: str, *args: Any) -> Any:
        """The other end's answer. What it changed in the arguments is changed here too."""
        packer = Packer(self)
        self._send(_encoded("ask", service, packer.pack(args)))
        lent = list(packer.listed)
        try:
            while (message := self._receive())[0] == "ask":
                self._serve(*message[1:])
            value, changed, printed = packer.unpack(message[1])
            sys.stdout.write(printed)
            for argument, new in zip(lent, changed, strict=True):
                refill(argument, new)
            if message[0] == "returned":
                return value
            error = self._error(*value)
        except Exception:
            raise self._broken(DISTURBED) from None
        raise error

    def serve_forever(self) -> None:
        while True:
            self._serve(*self._receive()[1:])

    def forget(self) -> None:
        self._kept.clear()
        self._remotes.clear()

    def refer_to(self, value: object) -> list[Any]:
        if isinstance(value, Remote):
            return [value._number]
        self._kept[id(value)] = value
        return [id(value), type(value).__name__, [name for name in _METHODS if hasattr(type(value), f"__{name}__")]]

    def referred_to(self, reference: list[Any]) -> Any:
        number, *description = reference
        if not description:
            return self._kept[number]
        if number not in self._remotes:
            self._remotes[number] = _remote_class(description[0][:80], tuple(description[1]))()
            vars(self._remotes[number]).update(_channel=self, _number=operator.index(number))
        return self._remotes[number]

    def _serve(self, service: str, packed: Any) -> None:
        packer = Packer(self)
        args = packer.unpack(packed)
        before, printed = list(map(fingerprint, packer.listed)), io.StringIO()

        def reply(kind: str, value: Any) -> bytes:
            packer.keep_first(len(before))  # in case a value has been packed in part
            lent = zip(packer.listed, before, strict=True)
            changed = tuple(
                None if old is not None and old == fingerprint(each) else contents(each) for each, old in lent
            )
            return _encoded(kind, packer.pack((value, changed, printed.getvalue()[:_MOST_PRINTED])))

        try:
            with redirect_stdout(sys.stdout if self.is_judge else printed):  # a test may read what is printed
                value = self._services[service](*args)
            message = reply("returned", value)
        except Exception as error:
            message = reply("raised", self._described(error, args[0] if args else None))
        self._send(message)

    def _described(self, error: Exception, function: Any) -> tuple[Any, ...]:
        classes = tuple((kind.__module__, kind.__name__) for kind in type(error).__mro__)
        details = {name: getattr(error, name) for name in _RUN_ERROR_FIELDS if name in vars(error)}
        # An error that came from the other end goes back as itself.
        reference = self.refer_to(vars(error).get("_original", error))
        return reference, classes, str(error), details, "" if self.is_judge else where_raised(function, error)

    def _error(self, reference: list[Any], classes: Any, message: str, details: Any, where: str) -> Exception:
        if isinstance(original := self.referred_to(reference), Exception):
            return original
        known = (known_class(module, name, self.names) for module, name in classes)
        base = next(kind for kind in known if kind and issubclass(kind, Exception))
        kind: Any = type(classes[0][1][:80], (base,), {"__str__": lambda _: str(message)})
        error: Exception = kind.__new__(kind)
        error.args = (str(message),) if message else ()
        if isinstance(error, RunError):
            vars(error).update({name: details[name] for name in _RUN_ERROR_FIELDS if name in details})
        vars(error).update(_original=original, where_raised=str(where))
        return error

    def _send(self, message: bytes) -> None:
        if self.fault:
            raise ChannelBroken
        try:
            self._connection.send_bytes(message)
        except OSError:
            raise self._broken(_ENDED) from None

    def _receive(self) -> Any:
        try:
            return json.loads(self._connection.recv_bytes(MOST_BYTES if self.is_judge else None))
        except (EOFError, ConnectionError):
            raise self._broken(_ENDED) from None
        except OSError:
            limit = format_size(MOST_BYTES, binary=True)
            raise self._broken(f"What your code returned is over the limit of {limit}, or is not data.") from None

    def _broken(self, why: str) -> ChannelBroken:
        self.fault = self.fault or why
        return ChannelBroken()


def _encoded(*message: Any) -> bytes:
    return json.dumps(message).encode()


@lru_cache(maxsize=256)
def _remote_class(name: str, methods: tuple[str, ...]) -> type[Remote]:
    def method(which: str) -> Callable[..., Any]:
        return lambda self, /, *args, **keywords: self._channel.ask(
            "method", self, which, args, tuple(keywords.items())
        )

    members = {f"__{each}__": method(each) for each in _METHODS if each in methods}
    return type(
        name, (Remote,), {"__doc__": property(lambda self: self._channel.ask("getattr", self, "__doc__")), **members}
    )


def _call_method(target: object, name: str, args: Any, keywords: Any) -> Any:
    if name not in _METHODS:
        raise AttributeError(name)
    return getattr(type(target), f"__{name}__")(target, *args, **dict(keywords))


def _public_attribute(target: object, name: str) -> Any:
    """Only of what a test or a check defines: from a generator or a function, attributes lead to the test itself."""
    is_open = _is_the_tests(target) or type(target).__module__.startswith("coursekit.exercises.labs")
    if name.startswith("_") or not is_open:
        raise AttributeError(f"{type(target).__name__!r} object has no attribute {name!r}")
    return getattr(target, name)


def _set_public(target: object, name: str, value: object) -> None:
    if name.startswith("_") or not _is_the_tests(target) or callable(getattr(target, name, None)):
        raise AttributeError(f"{name!r} of this {type(target).__name__} cannot be changed")
    setattr(target, name, value)


def _is_the_tests(target: object) -> bool:
    return type(target).__module__ == "__main__" or type(target) is SimpleNamespace
