import pytest
from hypothesis import given
from hypothesis import strategies as st

from zsvqa_hf.inference.journal import open_journal
from zsvqa_hf.vlm.prompting import Completion


@given(st.lists(st.lists(st.text(max_size=5), min_size=1, max_size=3), min_size=1, max_size=4), st.data())
def test_truncated_journal_keeps_complete_batches(tmp_path_factory, batches, draw):
    output = tmp_path_factory.mktemp("journal") / "out.json"
    path, end_offsets = output.with_name("out.json.progress"), []
    with open_journal(output, {}) as journal:
        header = path.stat().st_size
        for batch in batches:
            journal.append(dict(enumerate(map(Completion, batch), len(journal.completions))))
            end_offsets.append(path.stat().st_size)
        content = path.read_bytes()
    truncated_size = draw.draw(st.integers(header, len(content)))
    path.write_bytes(content[:truncated_size])
    with pytest.raises(KeyboardInterrupt), open_journal(output, {}) as journal:
        journal.append({99: Completion("next", truncated=True)})
        raise KeyboardInterrupt
    expected = [
        answer for batch, end in zip(batches, end_offsets, strict=True) if end <= truncated_size for answer in batch
    ]
    with open_journal(output, {}) as journal:
        assert journal.completions == dict(enumerate(map(Completion, expected))) | {99: ("next", True)}
