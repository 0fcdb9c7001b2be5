"""The register of the kinds of fault, and what a fault has to work with."""

import random
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

from campaign.cluster import Cluster
from campaign.load.load import Load

KINDS = {}


class Scene(NamedTuple):
    cluster: Cluster
    load: Load
    chance: random.Random


class Kind(NamedTuple):
    strike: Callable
    weight: float
    needs: str  # A table's name, "disk" or "s3".
    is_lasting: bool  # It holds until it is mended.
    may_overlap: bool  # It waits for nothing that a lasting fault could hold up.


def fault(name, weight=1, *, needs="", is_lasting=False, may_overlap=False):
    """Register a function. That of a lasting fault yields while the fault holds."""

    def register(function):
        def at_once(scene):
            function(scene)
            yield

        KINDS[name] = Kind(
            contextmanager(function if is_lasting else at_once),
            weight,
            needs,
            is_lasting,
            may_overlap,
        )
        return function

    return register
