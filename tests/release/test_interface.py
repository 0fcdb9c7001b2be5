"""Programs that were written against the release keep working: the interface only grows."""

import pytest

from release.interface import declared, printed, read_listing

# Each released fact that no longer holds, with the one that may stand in its place.
CHANGED = {
    # Trino cannot read inline vectors. The rows are the same either way, and so is the option.
    ("options", "inline_vectors = True"): "inline_vectors = False",
    # A rewrite now goes in steps, so a large table widens too, unless this is set.
    ("options", "widen_max_rows = 1000000"): "widen_max_rows = None",
}


def breaches(released, current):
    """An argument may stop being required, and none may start. Every other fact must stay."""
    for subject, facts in released.items():
        if (now := current.get(subject)) is None:
            yield f"{subject} is gone"
            continue
        for fact in facts:
            if not ({fact, CHANGED.get((subject, fact))} & {*now} or fact.startswith("requires ")):
                yield f"{subject} has lost: {fact}"
        yield from (
            f"{subject} now {f}" for f in now if f.startswith("requires ") and f not in facts
        )


@pytest.mark.slow
def test_the_interface_has_all_that_was_released(cli):
    assert list(breaches(read_listing(), declared() | printed(cli))) == []


def test_additions_pass_and_losses_and_new_demands_do_not():
    released = {"f()": ["keyword a", "requires a", "b = 1"], "g()": []}
    grown = {"f()": ["keyword a", "a = 0", "b = 1", "c = 2"], "g()": [], "h()": ["requires a"]}

    assert list(breaches(released, grown)) == []
    assert list(breaches(released, {"f()": ["keyword a", "b = 2", "requires c"]})) == [
        "f() has lost: b = 1",
        "f() now requires c",
        "g() is gone",
    ]
