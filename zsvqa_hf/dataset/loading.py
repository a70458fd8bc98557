"""`load`: from any source to a `datasets` object."""

import glob
from collections.abc import Mapping
from typing import Any

from zsvqa_hf.dataset.card import has_card
from zsvqa_hf.dataset.layout import find_outdated_copies
from zsvqa_hf.dataset.manifest import is_fold
from zsvqa_hf.dataset.preparation import prepare
from zsvqa_hf.dataset.prepared import Prepared, is_prepared
from zsvqa_hf.dataset.request import get_source_location
from zsvqa_hf.errors import ZsvqaError
from zsvqa_hf.io.files import get_cache_directory, to_path, to_paths
from zsvqa_hf.io.hashing import hash_json
from zsvqa_hf.sources import open_source
from zsvqa_hf.specs.base import accept_fields
from zsvqa_hf.specs.dataset import DatasetSpec, LoadSpec
from zsvqa_hf.splits import DEFAULT_FOLD_COUNT, STANDARD

# The fields of `DatasetSpec` other than its inputs.
SETTING_NAMES = tuple(
    field.name for field in DatasetSpec.iter_fields() if field.name not in ("source", "train", "validation")
)


@accept_fields(LoadSpec)
def load(spec: LoadSpec) -> Any:
    """Prepare a source in the cache if necessary, and load one of its configs.

    Loading a word fold builds six folds, unless `folds` or a prepared source sets their number.

    Args:
        spec: The source, its settings and the config.

    Returns:
        The result of `datasets.load_dataset`.

    Raises:
        ZsvqaError: The source cannot be prepared, or has no such config.
    """
    from datasets import load_dataset

    prepared = prepare_in_cache(spec, spec.config)
    prepared.get_config(spec.config)
    if glob.has_magic(str(prepared.root.absolute())):
        raise ZsvqaError(f"`datasets` reads the * ? or [ in {prepared.root} as a pattern. Rename the directory.")
    if not has_card(prepared):
        raise ZsvqaError(f"{prepared.root} has no valid README.md. Restore it with `zsvqa prepare {prepared.root}`.")
    return load_dataset(str(prepared.root.absolute()), spec.config, split=spec.split, streaming=spec.streaming)


def prepare_in_cache(spec: DatasetSpec, config: str = STANDARD) -> Prepared:
    """Open the source if it is a loadable prepared dataset, and otherwise its up-to-date copy in the cache.

    If `config` is a word fold, and neither `spec` nor the source has a fold count, the default number is built.
    """
    source = spec.inputs
    original = Prepared.open(source) if is_prepared(source) else None
    # The `repr` of these settings is part of the cache key.
    settings = {name: getattr(spec, name) for name in SETTING_NAMES}
    settings["images"] = [path.absolute() for path in to_paths(spec.images)]
    if is_fold(config) and not (spec.folds or (original and original.manifest.settings.fold_count)):
        settings["folds"] = DEFAULT_FOLD_COUNT
    if spec.held_out_words:
        settings["held_out_words"] = to_path(spec.held_out_words).absolute()
    settings = {name: value for name, value in settings.items() if value or (name, value) == ("seed", 0)}
    if original and not settings and _has_valid_image_column(original):
        return original
    # Each source has a separate directory, so that loading one never deletes the files of another.
    if (location := get_source_location(source)) is None:
        source = open_source(
            source, spec.columns, "split", config=spec.source_config, reference_type=spec.reference_type
        )
        source_key = [source.digest, str(source.base)]
    else:
        source_key = [location, repr(source) if isinstance(source, Mapping) else ""]
    directory = get_cache_directory("prepared", hash_json(source_key, repr(sorted(settings.items()))))
    return Prepared.open(prepare(source, directory, wait=True, **settings))


def _has_valid_image_column(prepared: Prepared) -> bool:
    if prepared.is_export or prepared.manifest.base_directory not in (None, str(prepared.root.resolve())):
        return False
    return not find_outdated_copies(prepared.read_images())
