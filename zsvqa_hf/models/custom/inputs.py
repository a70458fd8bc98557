"""Recording the text encoders and the files that the user's code reads."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from zsvqa_hf.encoders.features import record_text_encoders
from zsvqa_hf.encoders.pretrained import Pretrained
from zsvqa_hf.io.digests import hash_files
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.models.custom.source import is_library_file

# The libraries that open a file on their caller's behalf. Any other opens files of its own, such as a cache.
_READERS = frozenset("bz2 codecs configparser gzip lzma numpy pandas pathlib torch.serialization zipfile".split())
_OPENED_FILES: ContextVar[set[Path] | None] = ContextVar("opened_files", default=None)


@dataclass
class ExternalInputs:
    """What a model reads besides its code, its options and the dataset."""

    text_encoders: set[Pretrained] = field(default_factory=set)
    files: set[Path] = field(default_factory=set)

    @contextmanager
    def record(self) -> Iterator[None]:
        """Add the inputs that the block reads."""
        _install_audit_hook()
        token = _OPENED_FILES.set(self.files)
        try:
            with record_text_encoders(self.text_encoders):
                yield
        finally:
            _OPENED_FILES.reset(token)

    def compute_fingerprints(self) -> dict[str, str]:
        """Return the entries for `RunRecord.frozen_models`. They depend on file contents, not on paths."""
        encoders = sorted({encoder.fingerprint for encoder in self.text_encoders})
        fingerprints = {
            "text_encoder" if index == 1 else f"text_encoder_{index}": fingerprint
            for index, fingerprint in enumerate(encoders, start=1)
        }
        if digests := [digest.hex() for digest in hash_files(sorted(map(str, self.files))) if digest]:
            fingerprints["input_data"] = hash_json(digests)
        return fingerprints


@cache
def _install_audit_hook() -> None:
    sys.addaudithook(_record_opened_file)


def _record_opened_file(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (files := _OPENED_FILES.get()) is None:
        return
    name, _, flags = arguments
    if isinstance(name, int) or flags & (os.O_WRONLY | os.O_RDWR):
        return
    frame: FrameType | None = sys._getframe(1)
    while frame and is_library_file(frame.f_code.co_filename):
        module = frame.f_globals.get("__name__", "")
        if _READERS.isdisjoint((module, module.partition(".")[0])):
            return
        frame = frame.f_back
    if (path := Path(os.fsdecode(name)).absolute()).is_file():
        files.add(path)
