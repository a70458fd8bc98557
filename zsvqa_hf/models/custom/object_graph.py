"""Hashing a live class: its code, and every value, function and class that it can reach outside libraries.

A definition is a function, class or module of the user's. A binding is one named value that a definition uses: a
global, a closure cell, a default argument or an attribute.
"""

import hashlib
import importlib.util
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from zsvqa_hf.io.hashing import hash_bytes, hash_json
from zsvqa_hf.models.custom.source import describe_code, is_library_file, iter_code_objects, list_instructions

_DYNAMIC_LOOKUPS = ("globals", "eval", "exec", "__import__")  # built-ins that can reach any value
_LAUNCHER_VARIABLES = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE"})  # the processes of a job train the same model
_DEVICE_NAMES = frozenset({"cpu", "cuda", "cuda:0", "mps"})  # a run can move between devices
_METHOD_TYPES = (FunctionType, staticmethod, classmethod, property)


class _Value(NamedTuple):
    digest: str
    definitions: tuple[Any, ...]  # those that the value refers to, which `digest` does not cover
    opaque_type: str | None = None  # the type's name, if the value cannot be hashed


class _Binding(NamedTuple):
    owner: Any  # the namespace, cell or definition that stores the value
    name: str
    value: Any


class _StateChange(NamedTuple):
    owner: Any  # keeps its id from being reused
    before: _Value | None
    after_digest: str


# The bindings that a model's own code changed, such as a cache or a counter, by the owner's id and the name.
_STATE_CHANGES: dict[tuple[int, str], _StateChange] = {}


class _Pickler(pickle.Pickler):
    def __init__(self, write: Callable[[bytes], None], replace_object: Callable[[Any], Any]) -> None:
        super().__init__(SimpleNamespace(write=write), protocol=4)
        self._replace_object = replace_object

    def persistent_id(self, value: Any) -> Any:
        return self._replace_object(value)


class ObjectGraph:
    """The definitions that a class can reach, and their bindings, at the time of construction.

    Attributes:
        definitions: The class, then the other definitions in order of discovery.
        digest: Equal for classes that behave alike, in any process and directory.
        opaque_values: Descriptions of what `digest` cannot cover.
        reads_environment: Whether a function reads environment variables.
    """

    def __init__(self, root: type) -> None:
        self.definitions: list[Any] = [root]
        self.opaque_values: list[str] = []
        self.reads_environment = False
        self._package = root.__module__.partition(".")[0]  # the user's own, even if it is installed
        file = getattr(sys.modules.get(root.__module__), "__file__", None)
        self._directory = str(Path(file).absolute().parent) if file else None
        self._values: dict[tuple[int, str], _Value | None] = {}

        indices, descriptions = {id(root): 0}, []
        for definition in self.definitions:  # grows during the loop
            description: list[Any] = [describe_code(definition.__code__)] if type(definition) is FunctionType else []
            for binding in self._iter_bindings(definition):
                if value := self._resolve_binding(binding):
                    for other in value.definitions:
                        if indices.setdefault(id(other), len(indices)) == len(self.definitions):
                            self.definitions.append(other)
                    description.append((binding.name, value.digest, [indices[id(item)] for item in value.definitions]))
                    if value.opaque_type:
                        self.opaque_values.append(f"{binding.name} (a {value.opaque_type})")
            descriptions.append(description)
        self.digest = hash_json(descriptions)

    @contextmanager
    def ignore_state_changes(self) -> Iterator[None]:
        """Make later graphs see the present value of each binding that the block changes, until it changes again."""
        try:
            yield
        finally:
            for definition in self.definitions:
                for owner, name, value in self._iter_bindings(definition):
                    before, after = self._values.get((id(owner), name)), self._hash_value(value)
                    if before is None or before.digest != after.digest:
                        _STATE_CHANGES[id(owner), name] = _StateChange(owner, before, after.digest)

    def _resolve_binding(self, binding: _Binding) -> _Value | None:
        key = id(binding.owner), binding.name
        if key not in self._values:
            value, change = self._hash_value(binding.value), _STATE_CHANGES.get(key)
            self._values[key] = change.before if change and change.after_digest == value.digest else value
        return self._values[key]

    def _iter_bindings(self, definition: Any) -> Iterator[_Binding]:
        if isinstance(definition, FunctionType):
            yield from self._iter_function_bindings(definition)
            return
        if isinstance(definition, type):
            yield _Binding(definition, "__bases__", (definition.__name__, type(definition), *definition.__bases__))
        for name, value in sorted(vars(definition).items()):
            is_metadata = name.startswith("__annotate") or (name[:2] == "__" and not isinstance(value, _METHOD_TYPES))
            if not is_metadata and name != "_abc_impl":
                yield _Binding(definition if isinstance(definition, type) else vars(definition), name, value)

    def _iter_function_bindings(self, function: FunctionType) -> Iterator[_Binding]:
        yield _Binding(function, "the defaults", (function.__defaults__, function.__kwdefaults__, vars(function)))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is empty
                yield _Binding(cell, name, cell.cell_contents)
        # Sorted, because the order of instructions depends on Python's version.
        codes = list(iter_code_objects(function.__code__))
        bindings = {
            (binding.name, id(binding.owner)): binding
            for code in codes
            for binding in self._iter_global_bindings(code, function.__globals__)
        }
        yield from sorted(bindings.values(), key=lambda binding: binding.name)
        if any({"environ", "getenv"}.intersection(code.co_names) for code in codes):
            self.reads_environment = True
            candidates = [item for code in codes for item in code.co_consts] + [b.value for b in bindings.values()]
            names = {item for item in candidates if isinstance(item, str)}.intersection(os.environ)
            yield _Binding(
                function, "environ", {name: os.environ[name] for name in sorted(names - _LAUNCHER_VARIABLES)}
            )

    def _iter_global_bindings(self, code: CodeType, namespace: dict[str, Any]) -> Iterator[_Binding]:
        """Yield the globals that `code` loads or imports. For `module.name`, that is only the named attribute."""
        instructions, binding = list_instructions(code), None
        for index, (opcode, name) in enumerate(instructions):
            if (
                binding
                and opcode == "LOAD_ATTR"
                and self._is_user_module(binding.value)
                and name in vars(binding.value)
            ):
                binding = _Binding(vars(binding.value), name, vars(binding.value)[name])
                continue
            if binding:
                yield binding
            binding = None
            if opcode in ("LOAD_GLOBAL", "LOAD_NAME") and name not in ("__name__", "__builtins__"):
                if name in namespace:
                    binding = _Binding(namespace, name, namespace[name])
                elif name in _DYNAMIC_LOOKUPS:
                    self.opaque_values.append(f"{name}()")
            elif opcode == "LOAD_ATTR" and name == "import_module":
                self.opaque_values.append(f"{name}()")
            elif opcode == "IMPORT_NAME":
                (_, level), (_, attributes) = instructions[index - 2 : index]
                yield from self._iter_imported_bindings(name, level, attributes or (), namespace)

    def _iter_imported_bindings(
        self, name: str, level: int, attributes: tuple[str, ...], namespace: dict[str, Any]
    ) -> Iterator[_Binding]:
        """Execute an import statement of a function, unless it imports a library."""
        with suppress(ImportError, ValueError):  # an optional dependency
            package = name.partition(".")[0]
            if not level and package != self._package:
                spec = importlib.util.find_spec(package)
                locations = [spec.origin] if spec and spec.has_location else spec and spec.submodule_search_locations
                if all(is_library_file(str(location)) for location in locations or ()):
                    return
            module = __import__(name, namespace, None, attributes, level)
            if not attributes:
                yield _Binding(module, name, module)
            for attribute in attributes:
                yield _Binding(vars(module), attribute, getattr(module, attribute, None))

    def _is_user_module(self, value: object) -> bool:
        if not isinstance(value, ModuleType):
            return False
        file = vars(value).get("__file__") or next(iter(vars(value).get("__path__") or ()), None)
        package = value.__name__.partition(".")[0]
        if not file:  # built into Python or into an extension, or a notebook
            return package == "__main__"
        return package == self._package or (Path(file).is_absolute() and not is_library_file(file))

    def is_definition(self, value: object) -> bool:
        if isinstance(value, FunctionType):
            package = str(value.__globals__.get("__name__")).partition(".")[0]
            return package == self._package or not is_library_file(value.__code__.co_filename)
        if isinstance(value, type):
            module = sys.modules.get(value.__module__)
            if value.__module__ == "builtins":  # also the module of a class from `exec`
                return isinstance(vars(value).get("__module__"), str)
            return module is None or self._is_user_module(module)
        return self._is_user_module(value)

    def _hash_value(self, value: object) -> _Value:
        """Hash a value's pickle. Nothing is ever unpickled."""
        for use_memo in (False, True):  # a memo makes the bytes depend on object identity, but a cycle requires one
            digest, definitions = hashlib.sha256(), list[Any]()
            pickler = _Pickler(digest.update, partial(self._replace_object, definitions=definitions))
            pickler.fast = not use_memo
            with suppress(Exception):  # an object's own `__reduce__` can raise anything
                pickler.dump(value)
                return _Value(digest.hexdigest(), tuple(definitions))
        return _Value(type(value).__name__, (), type(value).__name__)

    def _replace_object(self, value: Any, definitions: list[Any]) -> Any:
        """Return what to pickle instead of a value whose own pickle is missing or unstable, or else None."""
        if isinstance(value, str):
            if self._directory and (value + os.sep).startswith(self._directory + os.sep):
                return [b"path", value.removeprefix(self._directory).encode()]
            return [b"device"] if value in _DEVICE_NAMES else None
        if isinstance(value, FunctionType | type | ModuleType) and self.is_definition(value):
            definitions.append(value)
            return ["definition"]
        match value:
            case ModuleType():
                return ["library", value.__name__]
            case FunctionType() if "<locals>" in value.__code__.co_qualname and not hasattr(value, "__wrapped__"):
                return [value.__code__.co_qualname, [cell.cell_contents for cell in value.__closure__ or ()]]
            case FunctionType() if hasattr(value, "__wrapped__"):  # it has the module and name of what it wraps
                return [value.__code__.co_qualname, value.__wrapped__]
            case FunctionType() | type():  # without the submodule, which may change between a library's versions
                return [str(value.__module__).partition(".")[0], value.__qualname__]
            case BuiltinFunctionType() if isinstance(value.__self__, ModuleType | type | None):
                return [value.__module__, value.__qualname__]
            case staticmethod() | classmethod():
                return [type(value), value.__func__]
            case property():
                return [value.fget, value.fset]
            case cached_property():
                return [value.func]
            case MappingProxyType():
                return [dict(value)]
            case set() | frozenset():
                return ["set", *sorted(value, key=lambda item: self._hash_value(item).digest)]
            case PurePath():
                return [str(value)]
            case torch.Tensor() if value.layout == torch.strided:
                content = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
                return [str(value.dtype), *value.shape, hash_bytes(content.data)]  # type: ignore[arg-type]
            case np.ndarray() if not value.dtype.hasobject:
                return [str(value.dtype), *value.shape, hash_bytes(value.tobytes())]
            case logging.Logger() | torch.device():
                return [type(value).__name__]
        if value is os.environ:
            return ["environ"]
        if hasattr(type(value), "cache_info"):  # `functools.cache`
            return ["cached", value.__wrapped__]
        return None
