"""A schema registry with Confluent's interface, and the schemas that it has given."""

import base64
import http.client
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any
from urllib.parse import quote

from headrace.errors import ServiceError
from headrace.inputs.formats.avro.schemas import (
    Schema,
    UnusableSchema,
    connect_schema,
    parse_schema,
)

AUTH_VARIABLE = "HEADRACE_SCHEMA_REGISTRY_AUTH"
_SECONDS = 10
_ANSWER_BYTES_MAX = 16 << 20
_REFERENCES_MAX = 200
_ID_MAX = 2**31 - 1
_NO_SCHEMA = "The registry has no schema {}, which it names."
_NOT_FOUND = range(40400, 40500)  # The registry's own codes, which a wrong path does not give.


@dataclass(frozen=True)
class Registered:
    """What a schema's id says of its messages. With neither of the two, they are JSON."""

    avro: Schema | None = None
    refusal: str | None = None  # Why they cannot be read.

    @cached_property
    def connect(self) -> dict[str, Any]:
        """The Avro schema as Kafka Connect would describe it."""
        return connect_schema(self.avro) if self.avro else {}


class _NotFound(Exception):
    """The registry is there, and has no such schema."""


class SchemaRegistry:
    """A client that remembers each schema, since none ever changes."""

    def __init__(self, url: str | None) -> None:
        self._url, self._known = url, dict[int, Registered]()

    def find(self, number: int) -> Registered:
        """A registry that is down raises, for that is no fault of a message's."""
        if self._url is None:
            return Registered(
                refusal="It seems to be Avro or Protobuf with a registry's schema; name the "
                "registry with the option schema_registry."
            )
        if number > _ID_MAX:
            return Registered(refusal=_NO_SCHEMA.format(number))
        if number not in self._known:
            try:
                self._known[number] = self._fetch(number)
            except _NotFound:
                return Registered(refusal=_NO_SCHEMA.format(number))
        return self._known[number]

    def _fetch(self, number: int) -> Registered:
        found = self._get(f"schemas/ids/{number}")
        if (kind := found.get("schemaType") or "AVRO") == "JSON":
            return Registered()
        if kind != "AVRO":
            return Registered(
                refusal=f"It is {str(kind).title()}, which is not read; send JSON or Avro."
            )
        try:
            return Registered(parse_schema(found["schema"], self._references(found, set())))
        except UnusableSchema as why:
            return Registered(refusal=f"Its Avro schema, number {number}, {why}.")

    def _references(self, schema: Any, seen: set[str]) -> Iterator[str]:
        for each in schema.get("references") or ():
            path = f"subjects/{quote(each['subject'], '')}/versions/{int(each['version'])}"
            if path not in seen and len(seen) < _REFERENCES_MAX:
                seen.add(path)
                found = self._get(f"{path}?deleted=true")
                yield from self._references(found, seen)
                yield found["schema"]

    def _get(self, path: str) -> Any:
        request = urllib.request.Request(f"{self._url}/{path}")
        if login := os.environ.get(AUTH_VARIABLE):
            secret = base64.b64encode(login.encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {secret}")
        try:
            with urllib.request.urlopen(request, timeout=_SECONDS) as response:
                found = json.loads(response.read(_ANSWER_BYTES_MAX))
            if isinstance(found, dict) and isinstance(found.get("schema"), str):
                return found
            cause = "its answer has no schema"
        except urllib.error.HTTPError as error:
            if error.code == 404 and _code_of(error) in _NOT_FOUND:
                raise _NotFound from None
            fix = {401: f"; set {AUTH_VARIABLE} to USER:PASSWORD", 404: "; check its URL"}
            cause = f"it answers {error.code}{fix.get(error.code, '')}"
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = str(getattr(error, "reason", error))
        raise ServiceError(f"The schema registry at {self._url} gives no schemas: {cause}.")


@cache
def registry_at(url: str | None) -> SchemaRegistry:
    return SchemaRegistry(url)


def _code_of(error: urllib.error.HTTPError) -> object:
    try:
        return json.loads(error.read(_ANSWER_BYTES_MAX))["error_code"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
