"""The `objects` measure: objects that are both detected in an image and named in its texts."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from zsvqa_hf.errors import ZsvqaError, format_examples
from zsvqa_hf.io.files import to_paths
from zsvqa_hf.io.ids import normalize_id
from zsvqa_hf.profiling.cache import sample_items
from zsvqa_hf.profiling.detections import Detections, detect_objects, read_detections
from zsvqa_hf.profiling.results import MeasureUnavailableError, ObjectDifference, Objects
from zsvqa_hf.profiling.texts import TextCorpus
from zsvqa_hf.sources.images import find_images
from zsvqa_hf.specs.profiling import ProfileSpec

_CANDIDATE_PERCENT = 80
# Forms of COCO's class names other than the regular plural.
_IRREGULAR_FORMS = {"person": "people", "knife": "knives", "mouse": "mice", "skis": "ski", "tv": "television"}
_EXCLUDED_PREFIXES = {"dog": "hot", "bear": "teddy"}  # with these, the name denotes another class


class ObjectCounts(NamedTuple):
    image_count: int
    counts: Counter[str]  # the number of images in which each object is both detected and named

    def compute_frequencies(self) -> dict[str, float]:
        """Return each object's relative frequency, in descending order."""
        total = self.counts.total()
        return {name: self.counts[name] / total for name in sorted(self.counts, key=lambda n: (-self.counts[n], n))}


def measure_objects(corpus: TextCorpus, spec: ProfileSpec) -> ObjectCounts:
    """Count the images in which each object is both detected and named."""
    texts: dict[Any, list[str]] = defaultdict(list)
    if "image_id" in corpus.rows.column_names:
        for image_id, text in zip(corpus.rows["image_id"].to_pylist(), corpus.texts, strict=True):
            if image_id is not None:
                texts[image_id].append(text)
    if not texts:
        raise MeasureUnavailableError(
            "It needs images: a prepared dataset, COCO captions, or a table with `image` or `image_id`."
        )
    file_names: dict[Any, str | None] = dict.fromkeys(texts)
    if "image" in corpus.rows.column_names:
        names_by_id = dict(zip(corpus.rows["image_id"].to_pylist(), corpus.rows["image"].to_pylist(), strict=True))
        file_names = {image_id: names_by_id[image_id] for image_id in file_names}
    if corpus.detections_path:
        detections = _read_image_detections(corpus.detections_path, file_names)
    else:
        sampled = dict(sample_items(list(file_names.items()), spec.image_sample, spec.seed))
        results = detect_objects(
            _resolve_image_paths(corpus, sampled, to_paths(spec.images)),
            spec.detector,
            label=f"Objects of {corpus.name}",
        )
        detections = dict(zip(sampled, results, strict=True))
    counts = Counter(
        name
        for image_id, scores in detections.items()
        for name, score in scores.items()
        if score >= spec.min_score and any(map(_compile_mention_pattern(name).search, texts[image_id]))
    )
    return ObjectCounts(len(detections), counts)


def _read_image_detections(path: Path, file_names: dict[Any, str | None]) -> dict[Any, Detections]:
    """Read the detections of the given images from a file that identifies them by id or by file name."""
    stored = read_detections(path)
    detections = {
        image_id: stored[key]
        for image_id, name in file_names.items()
        for key in (name, normalize_id(image_id))
        if key is not None and key in stored
    }
    if not detections:
        raise ZsvqaError(
            f"{path} names none of the images of the corpus: it has {format_examples(stored, 3) or 'no rows'}, and "
            f"the corpus has {format_examples(file_names, 3)}. Use the same ids in both."
        )
    return detections


def _resolve_image_paths(corpus: TextCorpus, file_names: dict[Any, str | None], roots: Sequence[Path]) -> list[str]:
    source_paths = corpus.find_images(file_names)
    extra_paths = find_images(
        {normalize_id(image_id): name for image_id, name in file_names.items() if image_id not in source_paths},
        roots,
        corpus.source_format,
    )
    if missing := [
        name or image_id
        for image_id, name in file_names.items()
        if image_id not in source_paths and normalize_id(image_id) not in extra_paths
    ]:
        raise MeasureUnavailableError(
            f"{len(missing):,} of {len(file_names):,} images were not found ({format_examples(missing, 3)}). "
            "Pass their directory as `images=`, or pass `detections=`."
        )
    return [source_paths.get(image_id) or extra_paths[normalize_id(image_id)] for image_id in file_names]


@cache
def _compile_mention_pattern(name: str) -> re.Pattern[str]:
    """Match `name` or its plural at word boundaries. `hot dog`, `hot-dog` and `hotdog` are equivalent."""
    forms = [r"[\s-]*".join(map(re.escape, form.split())) for form in (name, _IRREGULAR_FORMS.get(name)) if form]
    lookbehind = f"(?<!{_EXCLUDED_PREFIXES[name]}[ -])" if name in _EXCLUDED_PREFIXES else ""
    return re.compile(rf"\b{lookbehind}(?:{'|'.join(forms)})(?:s|(?<=[sxzho])es)?\b", re.IGNORECASE)


def compare_objects(corpora: Mapping[str, ObjectCounts]) -> dict[str, Objects]:
    """Return each corpus's result, with its difference from every other corpus.

    Yu and Sun test the common objects: those among the first corpus's most frequent 80% that occur in every corpus.
    """
    frequencies = {name: corpus.compute_frequencies() for name, corpus in corpora.items()}
    ranked = list(next(iter(frequencies.values()), ()))
    candidates = ranked[: -(-len(ranked) * _CANDIDATE_PERCENT // 100)]
    common = [label for label in candidates if all(label in values for values in frequencies.values())]
    return {
        name: Objects(
            images=corpus.image_count,
            counts={label: corpus.counts[label] for label in frequencies[name]},
            frequencies=frequencies[name],
            common=common,
            against={
                other: _compute_difference(frequencies[name], frequencies[other], common)
                for other in frequencies
                if other != name
            },
        )
        for name, corpus in corpora.items()
    }


def _compute_difference(first: dict[str, float], second: dict[str, float], common: list[str]) -> ObjectDifference:
    """Compute Yu and Sun's paired t-test, and the total variation distance, in which differences do not cancel."""
    from scipy import stats  # slow to import, and one corpus does not need it

    t = p = None
    if len(differences := [first[label] - second[label] for label in common]) > 1 and np.ptp(differences) > 1e-12:
        t, p = map(float, stats.ttest_1samp(differences, 0))
    distance = sum(abs(first.get(label, 0) - second.get(label, 0)) for label in first | second) / 2
    return ObjectDifference(t=t, p=p, distance=distance if first and second else None)
