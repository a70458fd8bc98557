"""`prepare`: from a source to a directory that `datasets.load_dataset` opens."""

import glob
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from zsvqa_hf.dataset import migrations
from zsvqa_hf.dataset.attach import Images, ImageSearch, attach_images
from zsvqa_hf.dataset.card import has_card
from zsvqa_hf.dataset.manifest import Manifest, SourceRecord
from zsvqa_hf.dataset.prepared import Prepared, has_zsvqa_manifest, is_prepared
from zsvqa_hf.dataset.request import SplitRequest, get_stored_model, resolve_settings
from zsvqa_hf.dataset.splitting import SplitCorpus, group_images
from zsvqa_hf.dataset.storage import store_dataset
from zsvqa_hf.errors import NewerFormatError, ZsvqaError, format_count, format_examples
from zsvqa_hf.io.files import lock_output_directory, to_path
from zsvqa_hf.sources.corpus import Corpus
from zsvqa_hf.specs.base import accept_fields
from zsvqa_hf.specs.dataset import PrepareSpec
from zsvqa_hf.splits import METHOD_VERSION, STANDARD
from zsvqa_hf.splits.candidates import explain_unused_words
from zsvqa_hf.splits.config import TokenizedCorpus
from zsvqa_hf.splits.thresholds import PAPER_THRESHOLDS
from zsvqa_hf.text.spacy_model import compute_model_fingerprint, load_model
from zsvqa_hf.version import __version__

if TYPE_CHECKING:
    from spacy.language import Language

TDIUC_QUESTIONS = (1_115_299, 538_868)
_MAX_LISTED_WORDS = 50  # per reason; the manifest has all

logger = logging.getLogger(__name__)


@accept_fields(PrepareSpec)
def prepare(spec: PrepareSpec) -> Path:
    """Build every config of a source.

    Settings that are not given stay as stored in the output. If the output already contains the same rows with the
    same settings, its split is kept, whichever release made it: only the images are updated and missing configs added.
    A new `folds` or `held_out_words` rebuilds only the configs that depend on it. Any other split is replaced, unless
    `keep_split` is set. A source that is a prepared dataset or an export keeps its split in the same way.

    Args:
        spec: The source, its settings and the output directory.

    Returns:
        The output directory.

    Raises:
        ZsvqaError: The source or its images are invalid, the output directory is locked or contains other files, or
            `keep_split` is set and the split would change.
    """
    source, output_directory = spec.inputs, spec.output_directory
    original = Prepared.open(source) if is_prepared(source) else None
    if output_directory is None and (not original or original.is_export):
        raise ZsvqaError("No output directory is given. Name it after the source, or as `output=`.")
    output_directory = to_path(output_directory or source)
    if glob.has_magic(str(output_directory.absolute())):
        logger.warning("`datasets` cannot load %s because its path contains one of * ? [.", output_directory)
    image_search = ImageSearch(spec)
    lock = lock_output_directory(
        output_directory, "dataset", wait=spec.wait, is_verified=has_zsvqa_manifest(output_directory)
    )

    if original:
        if spec.seed is not None or spec.thresholds or spec.spacy_model or spec.columns or spec.source_config:
            raise ZsvqaError(f"{source} is split already. To split with other settings, prepare its source again.")
        with lock:
            _prepare_from_dataset(spec, output_directory, image_search)
    else:
        # The source is opened before the lock creates the output directory, so that an invalid source leaves nothing.
        stored = _read_manifest(output_directory)
        request = SplitRequest.from_spec(spec, stored)
        with lock:
            if (current := _read_manifest(output_directory)) != stored:  # another process held the lock
                request = SplitRequest.from_spec(spec, current)
            _prepare_source(request, output_directory, image_search, keep_split=spec.keep_split)
    if spec.held_out_words:
        _log_unused_words(Prepared.open(output_directory).manifest.unused_words)
    return output_directory


def _log_unused_words(reasons: dict[str, str]) -> None:
    for reason in dict.fromkeys(reasons.values()):
        words = [word for word in reasons if reasons[word] == reason]
        logger.warning("Not held out, because the word %s: %s", reason, format_examples(words, _MAX_LISTED_WORDS))


def _prepare_source(
    request: SplitRequest, output_directory: Path, image_search: ImageSearch, *, keep_split: bool
) -> None:
    source, existing = request.source, _open_existing(output_directory)
    if not existing:
        return _build_dataset(request, output_directory, image_search, None, None)
    stored_source, is_intact = existing.manifest.source, _is_intact(existing)
    same_rows = stored_source.digest == source.digest or (is_intact and request.has_rows_of(existing))
    same_settings = request.has_settings_of(existing.manifest)
    if keep_split and not (same_rows and same_settings):
        raise _make_split_in_use_error(existing, "settings" if same_rows else "source")

    # Reuse image paths only for the same (possibly moved) source: another source may have the same file names.
    is_same_location = request.location is not None and stored_source.location == request.location
    is_same = is_same_location or (same_rows and not (stored_source.location and Path(stored_source.location).exists()))
    image_search = image_search.add_previous_roots(existing) if is_same else image_search
    if not (same_rows and is_intact):
        if keep_split and request.settings.list_changed_families(existing.manifest.settings):
            raise _make_split_in_use_error(existing, "settings")
        return _build_dataset(request, output_directory, image_search, None, existing.manifest)
    before = Images.from_prepared(existing) if is_same else Images.from_prepared(existing).clear_file_columns()
    if same_settings:
        images = attach_images(before, stored_source.kind, image_search, source)
        if not images.find_diverged_duplicates():
            record = replace(stored_source, digest=source.digest, location=request.location)
            manifest = replace(existing.manifest, source=record, settings=request.settings)
            manifest, images = _bundle_images(manifest, images, image_search, output_directory, existing.root)
            return _update_dataset(existing, output_directory, manifest, images, keep_split=keep_split)
        if keep_split:
            raise _make_split_in_use_error(existing, "images")
    return _build_dataset(request, output_directory, image_search, before, existing.manifest)


def _prepare_from_dataset(spec: PrepareSpec, output_directory: Path, image_search: ImageSearch) -> None:
    """Store the split of a prepared dataset or an export with the current image files."""
    original, existing = Prepared.open(spec.inputs), _open_existing(output_directory)
    original.check_intact()
    previous, settings, before = original, original.manifest.settings, Images.from_prepared(original)
    image_search = image_search.add_previous_roots(original)
    if existing and existing.root.resolve() != original.root.resolve():
        difference = _find_difference(existing.manifest, original.manifest)
        if difference and spec.keep_split:
            raise _make_split_in_use_error(existing, difference)
        if not difference:
            stored = existing.manifest.settings
            if (spec.keep_split or _has_configs_of(existing.manifest, original.manifest)) and _is_intact(existing):
                previous, existing_images = existing, Images.from_prepared(existing)  # it may have additional configs
                if before.attached or not existing_images.attached:
                    before = existing_images.copy_file_columns(before)
                else:
                    before, image_search = existing_images, image_search.add_previous_roots(existing)
            settings = replace(
                previous.manifest.settings,
                reference_type=settings.reference_type or stored.reference_type,
                fold_count=settings.fold_count or stored.fold_count,
                held_out_words=settings.held_out_words or stored.held_out_words,
            )
    images = attach_images(before, original.manifest.source.kind, image_search, None)
    if changed := images.find_diverged_duplicates():
        raise ZsvqaError(
            f"{original.root} was split when these were copies of other images, which they no longer are: "
            f"{format_examples(changed, 3)}. Prepare its source again."
        )
    manifest = replace(previous.manifest, settings=resolve_settings(spec, settings))
    manifest, images = _bundle_images(manifest, images, image_search, output_directory, original.root)
    _update_dataset(previous, output_directory, manifest, images, keep_split=spec.keep_split)


def _has_configs_of(manifest: Manifest, other: Manifest) -> bool:
    """Whether `manifest` has every config of `other`, with the same rows."""
    fingerprints = {name: record.fingerprint for name, record in manifest.configs.items()}
    return all(fingerprints.get(name) == record.fingerprint for name, record in other.configs.items())


def _find_difference(existing: Manifest, original: Manifest) -> str | None:
    """Return "source" or "settings" if the two datasets are different splits, and None otherwise."""
    if _has_configs_of(existing, original):
        return None
    if existing.source.digest != original.source.digest:
        return "source"
    return "settings" if existing.settings.clear_updatable() != original.settings.clear_updatable() else None


def _make_split_in_use_error(existing: Prepared, changed: str) -> ZsvqaError:
    return ZsvqaError(
        f"Runs depend on the split in {existing.root}, and its {changed} changed. Name another directory."
    )


def _open_existing(output_directory: Path) -> Prepared | None:
    """Open the dataset in `output_directory`, or return None if it has no valid manifest."""
    try:
        return Prepared.open(output_directory)
    except NewerFormatError:
        raise
    except ZsvqaError:
        return None


def _read_manifest(output_directory: Path) -> Manifest | None:
    return existing.manifest if (existing := _open_existing(output_directory)) else None


def _is_intact(prepared: Prepared) -> bool:
    try:
        prepared.check_intact()
    except ZsvqaError:
        return False
    return True


def _build_dataset(
    request: SplitRequest,
    output_directory: Path,
    image_search: ImageSearch,
    known: Images | None,
    replaced: Manifest | None,
) -> None:
    """Split the source. `known` contains images that were attached under other settings, and stay attached."""
    from importlib.metadata import version

    nlp, corpus, source = load_model(request.model), request.corpus, request.source
    settings = replace(request.settings, spacy_model=compute_model_fingerprint(nlp))
    images = Images.from_rows(corpus.rows)
    images = attach_images(
        images.copy_file_columns(known) if known else images, corpus.source_format, image_search, source
    ).merge_duplicates()
    if copies := len(images.table) - images.table["merged_into"].null_count:
        logger.info("Merged %s (identical file content).", format_count(copies, "duplicate image"))
    if near_duplicate_count := images.count_near_duplicates():
        logger.info("Grouped %s with the images they copy.", format_count(near_duplicate_count, "near-duplicate"))
    record = SourceRecord(
        name=source.name,
        kind=corpus.source_format,
        digest=source.digest,
        location=request.location,
        synthetic=source.synthetic,
        full_tdiuc=_is_full_tdiuc(corpus),
        has_split="in_training" in corpus.rows.column_names,
        renumbered_questions=corpus.renumbered_questions,
        notes=corpus.notes,
        columns=corpus.column_mapping,
    )
    logger.info("Splitting %s questions on %s images", f"{len(corpus.rows):,}", f"{len(images.table) - copies:,}")
    rows = images.merge_ids(corpus.rows)
    model_directory = to_path(request.model)
    manifest = Manifest(
        source=record,
        settings=settings,
        versions={"zsvqa-hf": __version__, "method": str(METHOD_VERSION), "spacy": version("spacy")},
        language=str(nlp.lang),
        several_references="answers" in rows.column_names,
        reference_type=corpus.reference_type if "answers" in rows.column_names else "single",
        spacy_model_directory=str(model_directory.resolve()) if model_directory.is_dir() else None,
    )
    tokenized = _tokenize_rows(rows, nlp, manifest, images)
    split = SplitCorpus.from_tokenized(tokenized)
    manifest = replace(manifest, unused_words=explain_unused_words(tokenized))
    del tokenized  # release its arrays before writing
    manifest, images = _bundle_images(manifest, images, image_search, output_directory)
    store_dataset(output_directory, manifest, split, images, replaced)


def _tokenize_rows(rows: pa.Table, nlp: "Language", manifest: Manifest, images: Images) -> TokenizedCorpus:
    settings = manifest.settings
    default_thresholds = "paper" if manifest.source.full_tdiuc else "auto"
    tokenized = TokenizedCorpus(
        rows,
        nlp,
        seed=settings.seed,
        thresholds=default_thresholds if settings.thresholds == "default" else settings.thresholds,
        fold_count=settings.fold_count,
        held_out_words=settings.held_out_words or None,
    )
    group_images(tokenized, images)
    return tokenized


def _bundle_images(
    manifest: Manifest,
    images: Images,
    image_search: ImageSearch,
    output_directory: Path,
    previous_directory: Path | None = None,
) -> tuple[Manifest, Images]:
    """Copy the images that have no permanent file into the dataset, and record in `manifest` where the images are."""
    images, base_directory = images.copy_cached_images(output_directory, previous_directory)
    roots = image_search.list_roots()
    return replace(manifest, has_images=images.attached, image_roots=roots, base_directory=base_directory), images


def _is_full_tdiuc(corpus: Corpus) -> bool:
    rows = corpus.rows
    has_split = corpus.source_format == "tdiuc" and "in_training" in rows.column_names
    training = int(np.sum(rows["in_training"].to_numpy())) if has_split else 0
    has_tdiuc_size = (training, len(rows) - training) == TDIUC_QUESTIONS
    return has_tdiuc_size and set(rows["question_type"].unique().to_pylist()) == set(PAPER_THRESHOLDS)


def _update_dataset(
    previous: Prepared, output_directory: Path, manifest: Manifest, images: Images, *, keep_split: bool
) -> None:
    """Store the split of `previous` with `images`, and build the configs that are missing or whose settings changed."""
    settings, existing = manifest.settings, _open_existing(output_directory)
    if manifest.several_references and settings.reference_type:
        manifest = replace(manifest, reference_type=settings.reference_type)
    changed_families = settings.list_changed_families(previous.manifest.settings)
    lacks_configs = not set(settings.list_configs()) <= {*manifest.configs, *manifest.unavailable}
    if existing and not (lacks_configs or changed_families) and _is_up_to_date(existing, manifest, images):
        return
    if manifest.versions.get("method") != str(METHOD_VERSION):
        logger.info("Keeping the split of an earlier release. Prepare into a new directory for the current method.")
    stored = SplitCorpus.from_prepared(migrations.enable_image_groups(previous) if images.attached else previous)
    manifest = migrations.add_source_details(manifest, stored.rows, stored.configs[STANDARD].split)
    corpus = stored.remove_families(changed_families)
    if lacks_configs or changed_families:
        try:
            nlp = load_model(get_stored_model(manifest))
        except ZsvqaError as error:
            if changed_families:
                raise
            logger.warning("The newer configs were not added. %s", error)  # attaching images needs no tagger
        else:
            tokenized = _tokenize_rows(corpus.rows, nlp, manifest, images)
            corpus = corpus.add_missing_configs(tokenized)
            manifest = replace(manifest, unused_words=explain_unused_words(tokenized))
            del tokenized  # release its arrays before writing
    if (
        keep_split
        and existing
        and existing.root.resolve() == previous.root.resolve()
        and (changed := stored.list_changed_configs(corpus))
    ):
        raise ZsvqaError(
            f"Runs depend on the split in {existing.root}, and its settings changed: `folds=` or `held_out_words=` "
            f"would change {format_examples(changed, 3)}. Name another directory."
        )
    store_dataset(output_directory, manifest, corpus, images, existing.manifest if existing else None)


def _is_up_to_date(existing: Prepared, manifest: Manifest, images: Images) -> bool:
    is_same = replace(manifest, data_dir=existing.manifest.data_dir, files=existing.manifest.files) == existing.manifest
    return (
        is_same and existing.has_files_as_written() and has_card(existing) and images == Images.from_prepared(existing)
    )
