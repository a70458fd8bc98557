import pytest
from support.corpora import make_rows, write_tdiuc


@pytest.fixture
def source(tmp_path):
    return write_tdiuc(tmp_path / "source", make_rows())
