import pytest

from headrace.table.index.index_build import BEFORE_INDEXING


@pytest.fixture
def rows_read():
    """The size of each data file that is read to index it."""
    sizes = []
    with BEFORE_INDEXING.enabled(lambda file: sizes.append(file.rows)):
        yield sizes
