import pytest

from support.rig import Rig


@pytest.fixture
def rig(redis_server, path):
    return lambda *arguments, **keywords: Rig(redis_server, path, *arguments, **keywords)
