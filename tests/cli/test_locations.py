import pytest

from headrace.errors import InvalidUsage
from headrace.sources.landing.folder import check_apart
from headrace.storage.storage import Storage

# Only names are compared, so no request is made.
UNUSED_STORE = {"endpoint": "http://127.0.0.1:1", "access_key_id": "x", "secret_access_key": "x"}


def check(landing, table):
    check_apart([Storage(landing, UNUSED_STORE)], Storage(table, UNUSED_STORE), Storage(".state"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("landing", "table"),
    [(".", "s3://lake/orders"), (".", "_lake/orders"), ("in", "input"), ("s3://a/in", "s3://b/in")],
)
def test_a_table_that_no_listing_reaches_is_apart(landing, table):
    check(landing, table)


@pytest.mark.parametrize(
    ("landing", "table"),
    [(".", "orders"), ("in", "in"), ("s3://a", "s3://a/orders"), ("orders/in", "orders")],
)
def test_a_table_and_its_landing_folder_may_not_hold_each_other(landing, table):
    with pytest.raises(InvalidUsage, match="is inside the"):
        check(landing, table)
