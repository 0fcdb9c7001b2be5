"""The URL of a cluster's Redis, and the form in which Celery and kombu take it."""

from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from headrace.errors import InvalidUsage

_SENTINEL_PORT = 26379


@dataclass(frozen=True, kw_only=True)
class SentinelUrl:
    """The parts of `sentinel://USER:PASSWORD@HOST:PORT,HOST:PORT/MASTER/DB`."""

    login: str  # The master's, as the URL spells it, with its @.
    sentinels: list[tuple[str, int]]
    master: str
    db: int
    sentinel_options: dict[str, Any]

    @classmethod
    def parse(cls, url: str) -> Self | None:
        """Return None for a URL of another scheme."""
        if not url.startswith("sentinel://"):
            return None
        try:
            location, _, rest = url.removeprefix("sentinel://").partition("/")
            login, at, hosts = location.rpartition("@")
            path, _, query = rest.partition("?")
            master, _, db = path.partition("/")
            addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
            given = dict(parse_qsl(query))
            options = {n: given.pop(f"sentinel_{n}", None) for n in ("username", "password")}
            if given or not master or master.isdecimal() or not all(a.hostname for a in addresses):
                raise ValueError
            return cls(
                login=login + at,
                sentinels=[(a.hostname or "", a.port or _SENTINEL_PORT) for a in addresses],
                master=unquote(master),
                db=int(db or 0),
                sentinel_options=options | {"socket_timeout": 2, "socket_connect_timeout": 2},
            )
        except ValueError:
            raise InvalidUsage(
                "A Sentinel URL must look like sentinel://:PASSWORD@HOST:26379,HOST:26379/MASTER/0."
            ) from None

    @property
    def credentials(self) -> dict[str, Any]:
        username, _, password = self.login.removesuffix("@").partition(":")
        return {"username": unquote(username) or None, "password": unquote(password) or None}


def for_kombu(url: str) -> tuple[str, dict[str, Any]]:
    """Return a broker's URL, and the transport options that go with it."""
    if parsed := SentinelUrl.parse(url):
        hosts = ((f"[{host}]" if ":" in host else host, port) for host, port in parsed.sentinels)
        urls = (f"sentinel://{parsed.login}{host}:{port}/{parsed.db}" for host, port in hosts)
        options = {"master_name": parsed.master, "sentinel_kwargs": parsed.sentinel_options}
        return ";".join(urls), options
    # Unlike Redis's own client, Celery checks no certificate unless the URL says so.
    if url.startswith("rediss:") and "ssl_cert_reqs=" not in url:
        url += f"{'&' if '?' in url else '?'}ssl_cert_reqs=required"
    return url, {}
