import pytest

from headrace.table.index import index_build


@pytest.fixture
def rows_read(monkeypatch):
    """The size of each data file that is read to index it."""
    sizes, read = [], index_build.read_data_file

    def counting(storage, file, schema):
        sizes.append(file.rows)
        return read(storage, file, schema)

    monkeypatch.setattr(index_build, "read_data_file", counting)
    return sizes
