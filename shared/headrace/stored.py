"""The names under which records are stored, spelt out so that a rename changes no format."""

from collections.abc import Iterable, Mapping
from typing import Any

from headrace.errors import UnsupportedTable


class Members:
    """A record's stored names, in their stored order, each with the attribute that holds it.

    A name alone stands for the attribute of that name. After renaming an attribute, write
    `stored_name="new_attribute"`.
    """

    def __init__(self, *alike: str, **renamed: str) -> None:
        self._attributes = {name: name for name in alike} | renamed

    @property
    def names(self) -> list[str]:
        return list(self._attributes)

    def dump(self, record: object) -> dict[str, Any]:
        return {name: getattr(record, attribute) for name, attribute in self._attributes.items()}

    def load(self, stored: Mapping[str, Any], subject: str) -> dict[str, Any]:
        """Return the keywords that make the record. `subject` says where it was stored."""
        refuse_unknown("member", stored, self._attributes, subject)
        return {self._attributes[name]: value for name, value in stored.items()}


def refuse_unknown(kind: str, found: Iterable[str], known: Iterable[str], subject: str) -> None:
    """A release that passed over what it does not know would drop it at its next write."""
    if unknown := set(found).difference(known):
        raise UnsupportedTable(
            f"{subject} has the {kind} {min(unknown)!r}, which this release does not know; "
            "upgrade Headrace."
        )
