import pytest

from headrace.failpoints import Failpoint


def test_every_action_gets_the_context_and_only_true_counts():
    failpoint, seen = Failpoint("here"), []
    assert failpoint("unseen") is False

    failpoint.enable(lambda context: "only truthy")
    assert failpoint("first") is False
    failpoint.enable(lambda context: True)
    failpoint.enable(seen.append)

    assert (failpoint("second"), seen) == (True, ["second"])
    assert Failpoint("here")("another") is False


def test_an_action_that_raises_is_disabled_when_its_block_ends_and_others_stay():
    failpoint, seen = Failpoint("here"), []
    failpoint.enable(seen.append)

    with pytest.raises(ZeroDivisionError), failpoint.enabled(lambda number: 1 / number):
        failpoint(0)
    failpoint(0)

    assert seen == [0, 0]
