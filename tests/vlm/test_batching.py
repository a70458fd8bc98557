from collections import Counter

import numpy as np
import pytest

from zsvqa_hf.vlm.batching import MemoryBackoff, batch_by_tokens, shuffle_by_image


def test_token_budget_counts_shared_prefix_once():
    assert batch_by_tokens("abab", [10] * 4, 100, 240) == [[0, 2, 1, 3]]
    assert batch_by_tokens("abab", [10] * 4, 100, 239) == [[0, 2], [1, 3]]
    assert batch_by_tokens("abab", [110] * 4, 0, 100) == [[0], [2], [1], [3]]


def test_epoch_visits_each_row_once_in_groups_of_one_image():
    images = np.repeat(np.arange(101), 10)
    order = shuffle_by_image(images, 4, 8, np.random.default_rng(0))
    assert sorted(order) == list(range(1010))
    groupings = Counter(tuple(Counter(batch).values()) for batch in images[order[:1008]].reshape(-1, 8))
    assert [grouping for grouping, _ in groupings.most_common(2)] == [(4, 4), (2, 2, 2, 2)]
    assert sorted(shuffle_by_image(images[:3], 4, 8, np.random.default_rng(0))) == [0, 1, 2]


@pytest.mark.parametrize(("error", "expected"), [(MemoryError(), [4, 2, 1]), (RuntimeError("shape"), [4])])
def test_backoff_raises_other_errors_and_stops_at_one_row(error, expected):
    batch_sizes = []

    def raise_error(rows):
        batch_sizes.append(len(rows))
        raise error

    with pytest.raises(type(error)):
        MemoryBackoff(raise_error)([0, 1, 2, 3])
    assert batch_sizes == expected
