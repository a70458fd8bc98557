"""Importing FILE.py:Class and MODULE:Class from their present source."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name

from zsvqa_hf.errors import ZsvqaError, describe_cause
from zsvqa_hf.io.files import to_path
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.models.custom.source import is_library_file


class _ImportedModules:
    """The user's modules that were imported for the most recent class."""

    def __init__(self) -> None:
        self._directory: Path | None = None
        self._added_path: str | None = None
        self._sources: dict[str, tuple[Path, bytes | None]] = {}  # by module name

    @contextmanager
    def track(self, directory: Path) -> Iterator[None]:
        """Let the block import from `directory`, after unloading modules that are outdated or from another one."""
        if directory != self._directory or any(_read_file(path) != old for path, old in self._sources.values()):
            self._unload()
        self._directory = directory
        if str(directory) not in sys.path:
            sys.path.append(str(directory))
            self._added_path = str(directory)
        known_names, dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode
        sys.dont_write_bytecode = True  # Python misses an edit that keeps a file's size and modification second
        try:
            yield
        finally:
            sys.dont_write_bytecode = dont_write_bytecode
            for name in sys.modules.keys() - known_names:
                file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
                if file and Path(file).is_relative_to(directory) and not is_library_file(file):
                    self._sources[name] = Path(file), _read_file(Path(file))

    def _unload(self) -> None:
        for name in self._sources:
            module = sys.modules.pop(name, None)
            parent, _, attribute = name.rpartition(".")
            if module and getattr(sys.modules.get(parent), attribute, None) is module:
                delattr(sys.modules[parent], attribute)
        if self._added_path in sys.path:
            sys.path.remove(self._added_path)
        self._sources, self._added_path = {}, None
        importlib.invalidate_caches()


_IMPORTED_MODULES = _ImportedModules()


@contextmanager
def import_class(reference: str) -> Iterator[object]:
    """Yield the object that `reference` names. Imports in the block are also refreshed by the next call.

    As under `python FILE.py` and `python -m MODULE`, the code may import sibling modules.

    Args:
        reference: FILE.py:Class or MODULE:Class.

    Raises:
        ZsvqaError: The file, the module or the name does not exist, or the code is invalid.
    """
    location, _, attribute = reference.rpartition(":")
    path = to_path(location).absolute() if location.endswith(".py") else None
    if path and not path.is_file():
        raise ZsvqaError(f"{location} does not exist. Pass FILE.py:Class or MODULE:Class.")
    with _IMPORTED_MODULES.track(path.parent if path else Path.cwd()):
        try:
            value = getattr(_execute_file(path), attribute) if path else resolve_name(reference)
        except (ImportError, AttributeError, SyntaxError, ValueError) as error:
            raise ZsvqaError(
                f"{reference} cannot be imported ({describe_cause(error)}). Check the file and the class's name."
            ) from None
        yield value


def _execute_file(path: Path) -> object:
    spec = importlib.util.spec_from_file_location(f"zsvqa_model_{hash_json(str(path))}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))  # no stale bytecode
    return module


def _read_file(path: Path) -> bytes | None:
    with suppress(OSError):
        return path.read_bytes()
    return None
