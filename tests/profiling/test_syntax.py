import random
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from zsvqa_hf import ZsvqaError, profile
from zsvqa_hf.profiling.kernel import compute_kernel_matrix, compute_similarity
from zsvqa_hf.profiling.trees import Forest, read_trees

from .reference_kernel import compute_reference_kernel

DOG, CAT = "(NP (D a) (N dog))", "(NP (D a) (N cat))"

labels = st.sampled_from("AB")  # so few that productions match often, and a word may equal a label
brackets = st.recursive(
    st.builds("({} {})".format, labels, st.sampled_from("xA")),
    lambda subtrees: st.builds(
        lambda label, children: f"({label} {' '.join(children)})",
        labels,
        st.lists(subtrees | st.just("x"), min_size=1, max_size=3),
    ),
    max_leaves=10,
)


def parse_trees(texts):
    return list(read_trees("\n".join(texts), "test"))


def generate_trees(count, seed, noun_count=6):
    rng = random.Random(seed)

    def generate_phrase():
        if rng.random() < 0.3:
            return f"(NP {generate_phrase()} (PP (P of) {generate_phrase()}))"
        return f"(NP (D a) (N n{rng.randrange(noun_count)}))"

    return [f"(S {generate_phrase()} (V v{rng.randrange(3)}))" for _ in range(count)]


def compute_similarity_matrix(texts):
    matrix = compute_kernel_matrix(Forest.from_trees(parse_trees(texts), include_words=True), decay=0.5)
    return matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))


def test_kernel_reproduces_published_example(write_file):
    assert compute_kernel_matrix(Forest.from_trees(parse_trees([DOG, CAT]), include_words=True)).tolist() == [
        [6, 3],
        [3, 6],
    ]
    (result,) = profile(write_file("pets.trees", f"{DOG}\n{CAT}"), measures="words,syntax", decay=1)
    assert (result["texts"], result["tokens"], result["syntax"]["trees"]) == (2, 4, 2)
    assert result["syntax"]["words"]["mean"] == pytest.approx(0.5)
    assert result["syntax"]["tags"]["mean"] == pytest.approx(1)


def test_default_decay_is_one_half(write_file):
    (result,) = profile(write_file("pets.trees", DOG + CAT), measures="syntax")
    assert result["syntax"]["words"]["mean"] == pytest.approx((0.5 + 0.5 * 1.5) / (1 + 0.5 * 1.5**2))


@pytest.mark.slow
@given(st.lists(brackets, min_size=2, max_size=6), st.sampled_from([1, 0.4]), st.booleans())
def test_kernel_equals_recursive_reference(texts, decay, include_words):
    trees = parse_trees(texts)
    forest = Forest.from_trees(trees, include_words=include_words)
    expected = np.array(
        [[compute_reference_kernel(a, b, decay=decay, include_words=include_words) for b in trees] for a in trees],
        float,
    )
    np.testing.assert_allclose(compute_kernel_matrix(forest, decay=decay), expected)
    values = [
        expected[a, b] and expected[a, b] / (expected[a, a] * expected[b, b]) ** 0.5
        for a, b in combinations(range(len(trees)), 2)
    ]
    assert compute_similarity(forest, decay=decay).mean == pytest.approx(np.mean(values))


@pytest.mark.slow
def test_blockwise_statistics_match_full_matrix_and_scipy(write_file):
    texts = generate_trees(1100, 0), generate_trees(300, 1, noun_count=5)
    first, second = profile(*(write_file(f"{n}.trees", "\n".join(t)) for n, t in enumerate(texts)), measures="syntax")
    values = [compute_similarity_matrix(t)[np.triu_indices(len(t), 1)] for t in texts]
    actual, expected = first["syntax"]["words"], stats.ttest_ind(*values)
    assert (actual["mean"], actual["deviation"]) == pytest.approx((values[0].mean(), values[0].std(ddof=1)))
    assert (actual["against"]["1"]["t"], actual["against"]["1"]["p"]) == pytest.approx(tuple(expected), rel=1e-6, abs=0)
    mirrored = second["syntax"]["words"]["against"]["0"]["interval"]
    assert actual["against"]["1"]["interval"] == pytest.approx([-mirrored[1], -mirrored[0]])


@pytest.mark.slow
def test_bootstrap_interval_is_calibrated_where_t_test_is_not(write_file):
    """For samples of one population, the interval rarely excludes 0, and its width matches the spread of the means."""
    files = [write_file(f"{seed}.trees", "\n".join(generate_trees(200, seed))) for seed in range(30)]
    results = [result["syntax"]["words"] for result in profile(files, measures="syntax")]
    tests = [test for result in results for test in result["against"].values()]
    assert np.mean([test["p"] < 0.05 for test in tests]) > 0.4
    assert np.mean([not test["interval"][0] < 0 < test["interval"][1] for test in tests]) < 0.12
    width = np.mean([np.diff(result["interval"]) for result in results])
    assert width == pytest.approx(2 * 1.96 * np.std([result["mean"] for result in results], ddof=1), rel=0.3)


def test_seed_determines_tree_sample(write_file):
    path = write_file("many.mrg", "\n".join(generate_trees(100, 0)))
    first, repeated, other = (
        profile(path, measures="syntax", tree_sample=20, seed=seed)[0]["syntax"] for seed in (1, 1, 2)
    )
    assert first["trees"] == 20
    assert first == repeated != other


def test_trees_option_reads_multiline_treebank_format(write_file):
    trees = write_file("parses.txt", "( (NP (D a)\r\n    (N dog)) )\r\n\r\n(ROOT (NP (D a) (N dog)))")
    (result,) = profile(write_file("pets.txt", "a dog\na dog"), trees=trees, measures="syntax")
    assert result["syntax"]["words"]["mean"] == pytest.approx(1)


def test_trees_above_node_limit_are_skipped_and_others_do_not_overflow(write_file):
    wide, deep = f"(S {'(N x)' * 899})", "(S " * 5000 + "x" + ")" * 5000
    (result,) = profile(write_file("big.trees", wide + wide + deep), measures="syntax")
    assert (result["syntax"]["skipped"], result["syntax"]["words"]["mean"]) == (1, pytest.approx(1))
    assert "skipped 1" in result["notes"][0]


def test_syntax_is_skipped_for_single_tree(write_file):
    (result,) = profile(write_file("one.trees", DOG), measures="syntax")
    assert result["syntax"] is None
    assert "two texts" in result["left_out"]["syntax"]


@pytest.mark.parametrize(
    ("invalid_tree", "message"),
    [
        ("(NP (D a)", "never closed"),
        ("a dog", "outside"),
        (")", "outside"),
        ("(NP)", "a child"),
        ("(S ((N x)))", "label"),
    ],
)
def test_invalid_tree_error_names_line(write_file, invalid_tree, message):
    with pytest.raises(ZsvqaError, match=f"bad.trees, line 2: .*{message}"):
        profile(write_file("bad.trees", f"{DOG}\n{invalid_tree}\n"), measures="syntax")
