"""Listing S3's keys as they are. obstore fails a whole listing on one key such as `a//b`."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from http.client import HTTPException
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode
from urllib.request import ProxyHandler, build_opener
from xml.etree import ElementTree


def list_keys(
    sign: Callable[[str], str], prefix: str, after: str, client: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yield objects in obstore's form. `sign` turns a query on the bucket into a signed URL."""
    proxy = client.get("proxy_url")
    opener = build_opener(ProxyHandler({"http": proxy, "https": proxy} if proxy else None))
    query = {"list-type": "2", "encoding-type": "url", "prefix": prefix}
    query |= {"start-after": prefix + after} if after else {}
    while True:
        url = sign(urlencode(query, quote_via=quote))
        try:
            with opener.open(url, timeout=client["read_timeout"].total_seconds()) as reply:
                page = ElementTree.parse(reply)
        except (HTTPException, ElementTree.ParseError):  # Their text may hold the signed URL.
            raise OSError("the reply is not a listing") from None
        decode = unquote_plus if page.findtext("{*}EncodingType") == "url" else str
        for item in page.iterfind("{*}Contents"):
            yield {
                "path": decode(item.findtext("{*}Key", "")).removeprefix(prefix),
                "size": int(item.findtext("{*}Size", "")),
                "last_modified": datetime.fromisoformat(item.findtext("{*}LastModified", "")),
                "e_tag": item.findtext("{*}ETag"),
            }
        if not (token := page.findtext("{*}NextContinuationToken")):
            return
        query["continuation-token"] = token
