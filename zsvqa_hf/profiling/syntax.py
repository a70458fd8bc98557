"""The `syntax` measure: the similarity of a corpus's parse trees, and its difference between corpora."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from zsvqa_hf.profiling.cache import compute_cached, sample_items
from zsvqa_hf.profiling.client import Client, RequestRejectedError, iter_batches, normalize_whitespace, send_batches
from zsvqa_hf.profiling.kernel import Similarity, compute_similarity
from zsvqa_hf.profiling.results import MeasureUnavailableError, SimilarityDifference, Syntax, TreeSimilarity
from zsvqa_hf.profiling.texts import TextCorpus
from zsvqa_hf.profiling.trees import MAX_NODES, Forest, Tree, read_trees
from zsvqa_hf.specs.profiling import ProfileSpec

MAX_PARSED_CHARACTERS = 1000  # a chart parser's time is cubic in the length


class TreeSample(NamedTuple):
    tree_count: int
    skipped_count: int
    words: Similarity
    tags: Similarity


def measure_syntax(corpus: TextCorpus, spec: ProfileSpec) -> TreeSample:
    """Compute the similarity of a sample of trees, with words and with POS tags as leaves."""
    sample_size = min(spec.tree_sample, len(corpus.rows if corpus.trees is None else corpus.trees))
    trees = [tree for tree in _sample_trees(corpus, spec) if len(tree) <= MAX_NODES]
    if len(trees) < 2:
        raise MeasureUnavailableError(
            f"It needs two texts of up to {MAX_PARSED_CHARACTERS:,} characters, or trees of up to {MAX_NODES} nodes."
        )
    words, tags = (
        compute_similarity(Forest.from_trees(trees, include_words=include_words), decay=spec.decay, seed=spec.seed)
        for include_words in (True, False)
    )
    return TreeSample(len(trees), sample_size - len(trees), words, tags)


def _sample_trees(corpus: TextCorpus, spec: ProfileSpec) -> list[Tree]:
    if corpus.trees is not None:
        return sample_items(corpus.trees, spec.tree_sample, spec.seed)
    server = CoreNLP(spec.corenlp)
    lines = map(normalize_whitespace, sample_items(corpus.texts, spec.tree_sample, spec.seed))
    parses = server.parse(
        [line for line in lines if len(line) <= MAX_PARSED_CHARACTERS], label=f"Parsing {corpus.name}"
    )
    return list(read_trees("\n".join(parses), f"The trees from {server.url}"))


def compare_syntax(samples: Mapping[str, TreeSample]) -> dict[str, Syntax]:
    """Return each corpus's result, with its difference from every other corpus."""
    words = _compare_similarities({name: sample.words for name, sample in samples.items()})
    tags = _compare_similarities({name: sample.tags for name, sample in samples.items()})
    return {
        name: Syntax(trees=sample.tree_count, skipped=sample.skipped_count, words=words[name], tags=tags[name])
        for name, sample in samples.items()
    }


def _compare_similarities(similarities: Mapping[str, Similarity]) -> dict[str, TreeSimilarity]:
    return {
        name: TreeSimilarity(
            mean=first.mean,
            deviation=first.deviation,
            interval=_compute_interval(first.resampled_means),
            against={
                other: _compute_difference(first, second) for other, second in similarities.items() if other != name
            },
        )
        for name, first in similarities.items()
    }


def _compute_difference(first: Similarity, second: Similarity) -> SimilarityDifference:
    """Compute Yu and Sun's t-test, which assumes independent pairs, and a bootstrap interval, which does not."""
    from scipy import stats  # slow to import, and one corpus does not need it

    t = p = None
    if first.deviation or second.deviation:
        summaries = (
            value
            for similarity in (first, second)
            for value in (similarity.mean, similarity.deviation, similarity.pair_count)
        )
        t, p = map(float, stats.ttest_ind_from_stats(*summaries))
    # Both corpora use the same seed, so pair resample i with resamples i - 1 and i + 1, which are independent of it.
    count = min(len(first.resampled_means), len(second.resampled_means))
    differences = [first.resampled_means[:count] - np.roll(second.resampled_means[:count], step) for step in (-1, 1)]
    interval = _compute_interval(np.concatenate(differences))
    return SimilarityDifference(difference=first.mean - second.mean, interval=interval, t=t, p=p)


def _compute_interval(resampled: np.ndarray) -> list[float]:
    return np.percentile(resampled, [2.5, 97.5]).tolist()


# Request one tree per line, even if it has several sentences. The server chooses the parser model.
_PROPERTIES = {
    "annotators": "tokenize,pos,parse",
    "ssplit.eolonly": "true",
    "parse.buildgraphs": "false",
    "outputFormat": "json",
}

# CoreNLP reports neither its version nor its model, so its parses of these texts are its fingerprint in the cache.
_PROBE_TEXTS = [
    "time flies like an arrow fruit flies like a banana",
    "who sang the old man the boats on the shore in 1984",
    "A well-fed dog watching ducks swim by with a red ball, two kids and a stick (wet).",
    "What color is the sign left of the man riding past that reads stop?",
    "actor attends premiere during festival held at theatre on friday night",
]


class _Sentence(msgspec.Struct):
    parse: str


class _Document(msgspec.Struct):
    sentences: list[_Sentence]


class CoreNLP(Client):
    product = "CoreNLP"
    server_name = "corenlp"

    def parse(self, texts: Sequence[str], *, label: str = "Parsing") -> list[str]:
        """Return a bracketed tree for each text, or an empty string for a text in which CoreNLP finds no token."""
        return compute_cached(
            [normalize_whitespace(text) for text in texts],
            lambda uncached: send_batches(iter_batches(uncached), self._parse_batch),
            fingerprint=[self.product, _PROPERTIES, self._parse_batch(_PROBE_TEXTS)],
            schema=str,
            label=label,
        )

    def _parse_batch(self, texts: list[str]) -> list[str]:
        headers = {"Content-Type": "text/plain; charset=utf-8"}  # any other type is URL-decoded, which loses + and %
        document = self.post("/", _Document, params=_PROPERTIES, data="\n".join(texts).encode(), headers=headers)
        trees = [re.sub(r"\s+", " ", sentence.parse, flags=re.ASCII) for sentence in document.sentences]
        if len(texts) == 1 and not trees:
            return [""]
        if len(trees) != len(texts):
            raise RequestRejectedError(f"{self.url} returned {len(trees)} trees for {len(texts)} lines. {self.hint}")
        return trees
