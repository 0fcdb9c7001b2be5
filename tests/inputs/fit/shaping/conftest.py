import pytest

from support.shaping import HASH_KEY


@pytest.fixture(autouse=True)
def hash_key(monkeypatch):
    monkeypatch.setenv("HEADRACE_HASH_KEY", HASH_KEY)
