"""An experiment as a TOML file: reading a user's file, and writing the resolved one that repeats a `run`.

The top-level keys are the keywords of `run`, and each `[[models]]` table is a `ModelSpec`. Paths are relative to the
file. The table `[record]` of a resolved file states what the experiment ran on.
"""

import difflib
import inspect
import json
import logging
import os
import platform
import tomllib
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from zsvqa_hf.dataset.prepared import Prepared, is_prepared
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.experiment.plan import PlannedModel
from zsvqa_hf.io.files import to_path, write_bytes
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.io.tables import open_text
from zsvqa_hf.models import MODELS
from zsvqa_hf.sources import BUILT_IN_SOURCES, is_local
from zsvqa_hf.specs.base import Spec
from zsvqa_hf.specs.dataset import ImageOptions, SourceSpec, SplitOptions
from zsvqa_hf.specs.training import ExecutionSpec, ExperimentSpec, Model, ModelOptions, ModelSpec
from zsvqa_hf.version import __version__

logger = logging.getLogger(__name__)

_FILE_NAMES = ("experiment.toml", "experiment.resolved.toml")  # the second, if the first is the user's own
_HEADER = "# Written by zsvqa ({}). Repeat it with: zsvqa run --experiment THIS_FILE --output OUT\n"
_LIBRARIES = ("accelerate", "datasets", "numpy", "peft", "pillow", "pyarrow", "spacy", "timm", "torch", "transformers")
_PATH_KEYS = frozenset(
    """source train validation images thresholds spacy_model held_out_words model models image_encoder text_encoder
    language_model answers""".split()
)
_RESERVED_NAMES = frozenset([*BUILT_IN_SOURCES, *MODELS, "all", "auto", "paper", "default"])  # never paths


class _Record(msgspec.Struct):
    directory: str = ""  # where the file was written
    versions: dict[str, str] = {}
    fingerprints: dict[str, str] = {}  # by config


def merge_experiment_file(spec: ExperimentSpec) -> tuple[ExperimentSpec, dict[str, str]]:
    """Return the spec of `spec.experiment`, overridden by the other options, and the fingerprints that it records.

    Raises:
        ZsvqaError: The file is not TOML, or has an unknown key or an invalid value.
    """
    if not spec.experiment:
        return spec, {}
    path = to_path(spec.experiment)
    overrides = spec.get_overrides(ExperimentSpec)
    del overrides["experiment"]
    try:
        with open_text(path) as file:
            values = tomllib.loads(file.read())
        record = msgspec.convert(values.pop("record", {}), _Record)
        # A copy of a resolved file still finds its inputs on the machine that wrote it.
        bases = [path.parent, *([Path(record.directory)] if record.directory else [])]
        values = _convert_paths(_validate_values(values, ExperimentSpec), lambda name: _locate_path(name, bases))
        if isinstance(models := values.get("models"), list):
            values["models"] = [_parse_model(model) if isinstance(model, dict) else model for model in models]
        for alternatives in ({"out", "output"}, {"seed", "seeds"}):
            if alternatives & overrides.keys():
                values = {key: value for key, value in values.items() if key not in alternatives}
        merged = ExperimentSpec(**values | overrides)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, json.JSONDecodeError, ZsvqaError) as error:
        raise ZsvqaError(f"In the experiment file {path}: {error}") from None
    installed = _get_versions()
    if changed := [f"{name} {old}" for name, old in record.versions.items() if installed.get(name, old) != old]:
        logger.warning("%s was written with %s. Results may differ with other versions.", path, ", ".join(changed))
    return merged, record.fingerprints


def _validate_values(values: dict[str, Any], spec_class: type[Spec]) -> dict[str, Any]:
    fields = {field.name: field for field in spec_class.iter_fields() if field.name != "experiment"}
    for key, value in values.items():
        if key not in fields:
            suggestion = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(key, fields, 1))
            raise ZsvqaError(f"there is no key {key!r}.{suggestion}")
        if fields[key].annotation in (bool, bool | None) and not isinstance(value, bool):
            raise ZsvqaError(f"{key} is {value!r}. Write true or false, without quotes.")
    return values


def _parse_model(table: dict[str, Any]) -> ModelSpec:
    if "model" not in _validate_values(table, ModelSpec):
        raise ZsvqaError("a [[models]] table has no key 'model'. Add it.")
    # TOML has no null, so options that contain one are written as a JSON string.
    encoded = [key for key in ("options", "processor_options") if isinstance(table.get(key), str)]
    return ModelSpec(**table | {key: json.loads(table[key]) for key in encoded})


def _convert_paths(values: Mapping[str, Any], convert: Callable[[str], str]) -> dict[str, Any]:
    """Apply `convert` to every value that may be a path, and to the file of FILE.py:Class."""

    def convert_value(key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [convert_value(key, item) for item in value]
        if isinstance(value, Mapping):
            return _convert_paths(value, convert) if key == "models" else dict(value)
        if not isinstance(value, str | os.PathLike) or value in _RESERVED_NAMES:
            return value
        file, separator, class_name = os.fspath(value).rpartition(".py:")
        return f"{convert(f'{file}.py')}:{class_name}" if separator else convert(class_name)

    return {key: convert_value(key, value) if key in _PATH_KEYS else value for key, value in values.items()}


def _locate_path(name: str, bases: list[Path]) -> str:
    """Return the first existing path. Any other name, such as a Hub repository's, is returned unchanged."""
    candidates = (Path(os.path.normpath(base.resolve() / to_path(name))) for base in bases)
    return next((str(path) for path in candidates if os.path.exists(path)), name)  # noqa: PTH110 (never raises)


def warn_about_other_rows(prepared: Prepared, expected_fingerprints: Mapping[str, str]) -> None:
    """Warn if the dataset's rows differ from those that a resolved experiment file records."""
    configs = prepared.manifest.configs
    changed = [
        name for name, old in expected_fingerprints.items() if name in configs and configs[name].fingerprint != old
    ]
    if changed:
        logger.warning("The rows of %s differ from those that the experiment file records.", ", ".join(changed))


def write_experiment_file(
    root: Path, spec: ExperimentSpec, models: list[PlannedModel], configs: list[str], prepared: Prepared
) -> None:
    """Write the file that repeats this call into `root`, with its defaults resolved and the library versions."""
    root = root.resolve()
    if spec.source is None or isinstance(spec.source, str | os.PathLike):
        values = spec.get_overrides(SourceSpec, SplitOptions, ImageOptions)
        if spec.source is None or not is_prepared(spec.source):
            values["split_seed"] = prepared.manifest.settings.seed
    else:
        values = {"source": prepared.root}  # the only copy on disk of a source in memory
    values |= {"configs": configs, "seeds": spec.training_seeds, "models": list(map(_describe_model, models))}
    values = _convert_paths(values, lambda name: _make_relative(name, root))
    fingerprints = {config: prepared.get_config(config).fingerprint for config in configs}
    values["record"] = msgspec.to_builtins(_Record(str(root), _get_versions(), fingerprints))
    if "columns" in values:
        values["columns"] = {name: header or "" for name, header in values["columns"].items()}
    body = tomli_w.dumps(values)
    if path := next((root / name for name in _FILE_NAMES if _is_replaceable(root / name)), None):
        write_bytes(path, (_HEADER.format(hash_json(body)) + body).encode())
    else:
        logger.warning(
            "%s in %s were edited, so the resolved experiment is not written.", " and ".join(_FILE_NAMES), root
        )


def _describe_model(model: PlannedModel) -> dict[str, Any]:
    spec, recipe = model.spec, model.recipe
    table: dict[str, Any] = {"name": spec.name, "model": _name_model(spec.model), "learning_rate": recipe.learning_rate}
    table |= {"image_encoder": recipe.image_encoder} | spec.get_overrides(ModelOptions, ExecutionSpec)
    table |= {"options": table.pop("model_options", None), "overwrite": None}
    for key in ("options", "processor_options"):
        if table.get(key):
            encoded = json.dumps(dict(table[key]), default=str)
            table[key] = encoded if "null" in encoded else json.loads(encoded)
    return {key: msgspec.to_builtins(value, enc_hook=_to_builtin) for key, value in table.items() if value is not None}


def _to_builtin(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else os.fspath(value)  # a NumPy scalar or a path


def _name_model(model: Model) -> str:
    """Return a class as FILE.py:Class. One without a file, as in a notebook, needs the file's name to be filled in."""
    if not isinstance(model, type):
        return os.fspath(model)
    file = getattr(inspect.getmodule(model), "__file__", None) or "FILE.py"
    return f"{file}:{model.__name__}"


def _make_relative(name: str, directory: Path) -> str:
    if not (is_local(name) and os.path.exists(path := to_path(name))):  # noqa: PTH110 (never raises)
        return name
    return Path(os.path.relpath(path.resolve(), directory)).as_posix()


def _is_replaceable(path: Path) -> bool:
    """Whether the file is missing, or is a resolved file that nobody has edited."""
    if not path.exists():
        return True
    header, _, body = path.read_bytes().decode(errors="replace").partition("\n")
    return f"{header}\n" == _HEADER.format(hash_json(body))


def _get_versions() -> dict[str, str]:
    return {"python": platform.python_version(), "zsvqa-hf": __version__} | {name: version(name) for name in _LIBRARIES}
