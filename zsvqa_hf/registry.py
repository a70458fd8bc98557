"""Lazily imported registries of source formats, configs, models and inference backends."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import TypeVar

from zsvqa_hf.errors import ZsvqaError

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """A mapping whose values are imported on first access, so that listing its keys imports nothing.

    Args:
        noun: What an entry is called in the error for an unknown name.
        import_paths: The `module:attribute` of each entry, by name.
    """

    def __init__(self, noun: str, import_paths: dict[str, str]) -> None:
        self._noun, self._import_paths = noun, import_paths

    def __getitem__(self, name: str) -> T:
        if name not in self._import_paths:
            raise ZsvqaError(f"There is no {self._noun} {name!r}. Choose from {', '.join(self)}.")
        return resolve_name(self._import_paths[name])

    def __contains__(self, name: object) -> bool:
        return name in self._import_paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._import_paths)

    def __len__(self) -> int:
        return len(self._import_paths)
