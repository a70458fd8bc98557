"""`profile`, which computes each measure on each corpus. A measure's module is imported only if it is requested."""

import os
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from typing import Any, TypeVar

from zsvqa_hf.io.files import StrPath, to_path
from zsvqa_hf.pages.page import check_page_path
from zsvqa_hf.profiling.inputs import read_corpora
from zsvqa_hf.profiling.results import MeasureUnavailableError, Profile
from zsvqa_hf.profiling.texts import TextCorpus
from zsvqa_hf.profiling.words import describe_formatting_differences, measure_words
from zsvqa_hf.specs.base import Option, SpecField, add_parameter_docs
from zsvqa_hf.specs.dataset import Paths
from zsvqa_hf.specs.profiling import TEXT_MEASURES, ProfileSpec

T = TypeVar("T")

_REQUIRED_PACKAGES = {"depth": "nltk", "syntax": "numba"}  # installed by the `profile` extra
_STORED_SETTINGS = (
    "seed", "chunk_size", "tree_sample", "decay", "grammar_sample", "image_sample", "detector", "min_score",
    "spacy_model",
)  # fmt: skip
_SOURCES_HELP = "Paths, tables such as a `datasets.Dataset`, lists of texts, or lists or dicts of these."
_SOURCES_FIELD = SpecField("*sources", Any, (), Option(_SOURCES_HELP))


def profile(
    *sources: Any,
    measures: str | Iterable[str] | None = None,
    column: str | None = None,
    config: str | Sequence[str] | None = None,
    split: str | Sequence[str] | None = None,
    source_config: str | None = None,
    by_type: bool = False,
    chunk_size: int = ProfileSpec.chunk_size,
    spacy_model: StrPath = ProfileSpec.spacy_model,
    corenlp: str | None = None,
    trees: Paths | None = None,
    tree_sample: int = ProfileSpec.tree_sample,
    decay: float = ProfileSpec.decay,
    languagetool: str | None = None,
    grammar_sample: int | None = ProfileSpec.grammar_sample,
    images: Paths | None = None,
    image_sample: int = ProfileSpec.image_sample,
    detector: str = ProfileSpec.detector,
    detections: Paths | None = None,
    min_score: float = ProfileSpec.min_score,
    seed: int = ProfileSpec.seed,
    output: StrPath | None = None,
) -> list[Profile]:
    """Compare the language of sets of questions or captions.

    Args:
        *sources: The corpora. The keywords are the fields of `ProfileSpec`.

    Returns:
        One `Profile` per corpus. A measure whose server, package or data is missing is None, and `left_out` gives
        the reason.

    Raises:
        ZsvqaError: An option is invalid, a source is missing, unreadable or empty, or `output` is an existing file
            that zsvqa-hf did not write.
    """
    spec = ProfileSpec(
        measures=measures,
        column=column,
        config=config,
        split=split,
        source_config=source_config,
        by_type=by_type,
        chunk_size=chunk_size,
        spacy_model=spacy_model,
        corenlp=corenlp or os.environ.get("ZSVQA_CORENLP"),
        trees=trees,
        tree_sample=tree_sample,
        decay=decay,
        languagetool=languagetool or os.environ.get("ZSVQA_LANGUAGETOOL"),
        grammar_sample=grammar_sample,
        images=images,
        image_sample=image_sample,
        detector=detector,
        detections=detections,
        min_score=min_score,
        seed=seed,
        output=output,
    )
    if spec.output:
        check_page_path(to_path(spec.output))
    profiles = _Profiler(read_corpora(sources, spec), spec).compute_profiles()
    if spec.output:
        from zsvqa_hf.profiling.page import write_profile_page

        write_profile_page(to_path(spec.output), profiles)
    return profiles


profile.__doc__ = add_parameter_docs(profile.__doc__, [_SOURCES_FIELD, *ProfileSpec.iter_fields()])


class _Profiler:
    """Adds the results of each requested measure to the corpora's profiles."""

    def __init__(self, corpora: Sequence[TextCorpus], spec: ProfileSpec) -> None:
        self.corpora, self.spec = corpora, spec
        notes = describe_formatting_differences(corpora) if set(spec.selected_measures) & set(TEXT_MEASURES) else []
        settings = {name: getattr(spec, name) for name in _STORED_SETTINGS}
        self.profiles = {
            corpus.name: Profile(
                name=corpus.name,
                texts=len(corpus.rows),
                tokens=None,
                types=None,
                mean_length=None,
                sttr=None,
                lengths=None,
                depth=None,
                syntax=None,
                grammar=None,
                objects=None,
                left_out={},
                notes=[*corpus.notes, *notes],
                settings=settings | ({"detector": corpus.detections_path.name} if corpus.detections_path else {}),
            )
            for corpus in corpora
        }

    def compute_profiles(self) -> list[Profile]:
        handlers = {
            "words": self._add_words,
            "depth": self._add_depth,
            "syntax": self._add_syntax,
            "grammar": self._add_grammar,
            "objects": self._add_objects,
        }
        for measure in self.spec.selected_measures:
            if (package := _REQUIRED_PACKAGES.get(measure)) and not find_spec(package):
                for result in self.profiles.values():
                    result["left_out"][measure] = f'It needs {package}. In the clone, run `pip install ".[profile]"`.'
            else:
                handlers[measure]()
        return list(self.profiles.values())

    def _add_words(self) -> None:
        for corpus in self.corpora:
            result = self.profiles[corpus.name]
            result.update(measure_words(corpus.tokens, self.spec.chunk_size))
            if result["sttr"] is None:
                result["left_out"]["sttr"] = (
                    f"The corpus is shorter than one chunk of {self.spec.chunk_size:,} tokens. Pass a smaller "
                    "`chunk_size=`, and compare only ratios of the same chunk size."
                )

    def _add_depth(self) -> None:
        from zsvqa_hf.profiling.depth import measure_depth

        for name, depth in self._measure_corpora("depth", measure_depth).items():
            self.profiles[name]["depth"] = depth

    def _add_syntax(self) -> None:
        from zsvqa_hf.profiling.syntax import compare_syntax, measure_syntax

        for name, syntax in compare_syntax(self._measure_corpora("syntax", measure_syntax)).items():
            self.profiles[name]["syntax"] = syntax
            if skipped_count := syntax["skipped"]:
                note = f"syntax skipped {skipped_count:,} of the sampled texts of {name}, which are too long or empty."
                self.profiles[name]["notes"].append(note)

    def _add_grammar(self) -> None:
        from zsvqa_hf.profiling.grammar import measure_grammar

        for name, grammar in self._measure_corpora("grammar", measure_grammar).items():
            self.profiles[name]["grammar"] = grammar

    def _add_objects(self) -> None:
        from zsvqa_hf.profiling.objects import compare_objects, measure_objects

        for name, objects in compare_objects(self._measure_corpora("objects", measure_objects)).items():
            self.profiles[name]["objects"] = objects

    def _measure_corpora(self, measure: str, function: Callable[[TextCorpus, ProfileSpec], T]) -> dict[str, T]:
        """Return the results of `function` by corpus name. Where it is unavailable, record why in `left_out`."""
        results = {}
        for corpus in self.corpora:
            try:
                results[corpus.name] = function(corpus, self.spec)
            except MeasureUnavailableError as error:
                self.profiles[corpus.name]["left_out"][measure] = str(error)
        return results
