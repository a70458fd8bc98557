"""Locating, fingerprinting and loading pretrained models."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hub
import msgspec
import torch
from huggingface_hub import utils as hub_utils

from zsvqa_hf.errors import ZsvqaError, describe_cause, format_examples
from zsvqa_hf.io.digests import hash_files_together
from zsvqa_hf.io.files import StrPath, to_path
from zsvqa_hf.io.records import read_json
from zsvqa_hf.runtime.devices import get_default_device, get_frozen_dtype

logger = logging.getLogger(__name__)

RESNET18, VGG19 = "timm/resnet18.tv_in1k", "timm/vgg19.tv_in1k"
_SHORT_NAMES = {"resnet18": RESNET18, "vgg19": VGG19}
_HUB_TIMEOUT_SECONDS = 10  # for the metadata request that precedes a download


def locate_model_files(name: str, filenames: Sequence[str], *, hint: str) -> list[Path]:
    """Return the local paths of a model's files. The network is used only for files that are not cached.

    Args:
        name: A directory or a repository on the Hub.
        filenames: The files to locate.
        hint: The advice that ends an error message.

    Raises:
        ZsvqaError: A file is missing and cannot be downloaded.
    """
    if Path(name).is_dir():
        if missing := [filename for filename in filenames if not Path(name, filename).is_file()]:
            raise ZsvqaError(f"The model directory {name} has no {' and no '.join(missing)}. {hint}")
        return [Path(name, filename).absolute() for filename in filenames]
    try:
        return [_download(name, filename) for filename in filenames]
    except Exception as error:  # the Hub client also propagates the exceptions of its HTTP library
        raise ZsvqaError(
            f"The model {name} is not a directory and cannot be downloaded ({describe_cause(error)}). {hint}"
        ) from None


def resolve_model_name(name: StrPath) -> str:
    """Return the canonical name of a model: its repository on the Hub, or its directory's absolute path."""
    if repository := _SHORT_NAMES.get(str(name).lower().replace("-", "")):
        return repository
    directory = to_path(name)
    return str(directory.resolve()) if directory.is_dir() else str(name)


def compute_fingerprint(files: Sequence[Path], method: str) -> str:
    """Hash a model's weight and configuration `files` together with `method`, which names how they are used.

    Change `method` whenever the same files would produce different features.
    """
    if (fingerprint := hash_files_together([str(path) for path in files], method)) is None:
        raise ZsvqaError(f"One of {format_examples(files)} cannot be read. Restore the file.")
    return fingerprint


def _download(repository: str, filename: str) -> Path:
    if isinstance(cached := hub.try_to_load_from_cache(repository, filename), str):
        return Path(cached)
    # A download retries for a long time, so first check once that the file is available.
    hub.get_hf_file_metadata(hub.hf_hub_url(repository, filename), timeout=_HUB_TIMEOUT_SECONDS)
    logger.info("Downloading %s of %s", filename, repository)
    return Path(hub.hf_hub_download(repository, filename))


_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_MODEL_SUFFIXES = (".jinja", ".json", ".model", ".safetensors", ".txt")


class _Config(msgspec.Struct):
    text_config: dict[str, Any] | None = None
    vision_config: dict[str, Any] | None = None


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Pretrained:
    """The files of a `transformers` model. Opening it does not import that library."""

    name: str  # a repository on the Hub, or a directory
    hint: str
    files: tuple[Path, ...]  # the configuration, then the weights
    is_dual_encoder: bool  # embeds images and texts in one space, as SigLIP and CLIP do

    @classmethod
    def open(cls, name: str, *, hint: str) -> Self:
        """Locate the model `name`, downloading it if necessary. `hint` ends each error message."""
        [config_path] = locate_model_files(name, ["config.json"], hint=hint)
        config = read_json(config_path, _Config, hint=hint)
        is_dual_encoder = config.text_config is not None and config.vision_config is not None
        return cls(name, hint, (config_path, *_locate_weights(name, config_path.parent, hint)), is_dual_encoder)

    @property
    def fingerprint(self) -> str:
        return compute_fingerprint(self.files, "transformers")

    @property
    def local_files(self) -> tuple[Path, ...]:
        """The files that a run must bundle: all of a local model's, and none of a Hub model's."""
        if not (directory := Path(self.name)).is_dir():
            return ()
        return tuple(sorted(path for path in directory.iterdir() if path.suffix in _MODEL_SUFFIXES and path.is_file()))

    def load(self, auto_class: Any, **options: Any) -> Any:
        """Call `auto_class.from_pretrained` on this model, without remote code."""
        with translate_load_errors(self.name, self.hint):
            return auto_class.from_pretrained(self.name, trust_remote_code=False, **options)

    def load_frozen(
        self, auto_class: Any, *, device: torch.device | None = None, fp32: bool = False, **options: Any
    ) -> Any:
        """Load the model for inference. `transformers` keeps the layers that would overflow fp16 in fp32.

        Args:
            auto_class: The `transformers` class to load.
            device: Default: this process's device.
            fp32: Use fp32 rather than the device's half precision.
            **options: Further keywords of `from_pretrained`.

        Raises:
            ZsvqaError: The model cannot be loaded, or a weight is missing and would be initialized randomly.
        """
        device = device or get_default_device()
        dtype = torch.float32 if fp32 else get_frozen_dtype(device)
        # By default, GPU training would download compiled kernels, and a loaded run would predict without them.
        options |= {"use_safetensors": True, "use_kernels": False}
        model, loading_info = self.load(auto_class, dtype=dtype, output_loading_info=True, **options)
        # Encoders are often saved without the pooler, which we do not use.
        if missing := sorted(key for key in loading_info["missing_keys"] if not key.startswith("pooler.")):
            raise ZsvqaError(f"The weights of {self.name} lack {missing[0]}. {self.hint}")
        return model.eval().requires_grad_(False).to(device)


def _locate_weights(name: str, directory: Path, hint: str) -> list[Path]:
    """Return the single weights file, or the shards that the index lists."""
    if not (directory / _SHARD_INDEX).is_file():
        try:
            return locate_model_files(name, [_WEIGHTS], hint=hint)
        except ZsvqaError:
            with suppress(ZsvqaError):
                locate_model_files(name, [_SHARD_INDEX], hint=hint)
            if not (directory / _SHARD_INDEX).is_file():
                raise
    shards = read_json(directory / _SHARD_INDEX, _ShardIndex, hint=hint).weight_map.values()
    return locate_model_files(name, sorted(set(shards)), hint=hint)


@contextmanager
def translate_load_errors(name: str, hint: str) -> Iterator[None]:
    """Silence the logging of `transformers`, and convert any exception into one `ZsvqaError`."""
    from transformers.utils import logging

    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if had_progress_bars:
        logging.disable_progress_bar()
        hub_utils.enable_progress_bars()  # the line above also disables those of downloads
    try:
        yield
    except Exception as error:
        raise ZsvqaError(f"The model {name} cannot be loaded ({describe_cause(error)}). {hint}") from None
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
