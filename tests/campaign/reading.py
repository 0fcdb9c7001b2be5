"""Reading a table as an outsider does: its rows with deltalake, and its positions from the log."""

import json
from bisect import bisect_right

import polars as pl
import pyarrow as pa
import xxhash

_HASHES = 2**32


def rows_of(reader, spec):
    """A mirrored table has more columns than its model, once its source has been altered."""
    return pl.from_arrow(pa.table(reader.scan())).select(spec.schema.names()).cast(spec.schema)


def digest(rows):
    """Return what two frames have in common only if their rows are the same, in any order."""
    hashes = rows.hash_rows()
    return len(rows), (hashes // 2**32).sum(), (hashes % 2**32).sum()


def hash_of(key):
    """Return the 32 bits that choose a key's shard."""
    return xxhash.xxh3_128_intdigest(key.to_bytes(8, "little", signed=True)) >> 96


def stripe_starts(definition):
    shards, seams = definition["shards"], (definition.get("reshards") or [{}])[-1].get("seams", ())
    return sorted({*(-(-shard * _HASHES // shards) for shard in range(shards)), *seams})


def positions_by_version(folder):
    """Yield, for each version, a function from a hash to the positions of its stripe."""
    starts, stripes = stripe_starts(_document(folder, "table.json")), {}
    for version, commit in enumerate(sorted(folder.glob("_delta_log/0*.json"))):
        assert int(commit.stem) == version, f"{folder.name} lacks version {version}."
        actions = map(json.loads, commit.read_text().splitlines())
        pointers = {a["txn"]["appId"]: a["txn"]["version"] for a in actions if "txn" in a}
        if (number := pointers.get("headrace.definition")) is not None:
            starts = stripe_starts(_document(folder, f"definitions/{number:020}.json"))
        if (number := pointers.get("headrace.state")) is not None:
            shards = _document(folder, f"state/{number:020}.json")["shards"]
            stripes = {n: alike["positions"] for alike in shards for n in alike["numbers"]}
        yield lambda at, starts=starts, stripes=stripes: stripes.get(
            bisect_right(starts, at) - 1, {}
        )


def all_stripe_starts(folder):
    definitions = [folder / "_headrace/table.json", *folder.glob("_headrace/definitions/*.json")]
    return sorted(
        {at for path in definitions for at in stripe_starts(json.loads(path.read_text()))}
    )


def _document(folder, path):
    return json.loads((folder / "_headrace" / path).read_text())
