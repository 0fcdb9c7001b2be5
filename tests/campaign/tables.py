"""The tables of a campaign. Between them, they have every source and every merge rule."""

from collections.abc import Callable
from dataclasses import dataclass, field

import polars as pl

from support.model import Model
from support.rule_models import CombiningModel, HistoryModel

LARGE_KEYS = 200_000
TOPIC, PARTITIONS = "events", 3
MIRRORED = "shop.public.accounts"
# Small enough that buckets fill and the log is cleaned, again and again.
OPTIONS = {
    "settle_time": 0,
    "min_refresh_interval": 30,
    "checkpoint_interval": 25,
    "history_retention": 120,
    "allow_short_history": True,
}
_AGGREGATE, _GROUPS = {"clicks": "sum", "top": "max"}, {"crm_at": ["name"]}
_TEXTS = {"v", "w", "name", "region"}


class _History:
    """A model for each key, since a model works out all its versions whenever it is asked."""

    def __init__(self, columns):
        self._columns, self._of_key = columns, {}

    def apply(self, operation, records):
        counts = {}
        for record in records:
            model = self._of_key.setdefault(record["id"], HistoryModel(self._columns, ["seq"]))
            (effect,) = model.apply(operation, [record])
            counts[effect] = counts.get(effect, 0) + 1
        return counts

    def versions_of(self, key):
        return self._of_key[key].versions


@dataclass(frozen=True, kw_only=True)
class Spec:
    name: str
    columns: list[str]
    model: Callable  # It takes the columns.
    definition: dict = field(default_factory=dict)
    options: dict = field(default_factory=lambda: {"target_row_num": 40})
    push: Callable | None = None  # It makes an operation and its rows, from chance and a number.
    file: Callable | None = None  # It makes the rows of a landed file, in the same way.
    mode: str = "upsert"
    is_released: bool = False  # Release 0.1 creates it, and serves it until the upgrade.
    is_followed: bool = False

    @property
    def path(self):
        return self.name.replace(".", "/")

    @property
    def schema(self):
        added = ["__START_AT", "__END_AT"] if self.definition.get("scd2") else []
        return pl.Schema({n: pl.String if n in _TEXTS else pl.Int64 for n in self.columns + added})


def _push_plain(chance, number):
    operation, text = chance.choice(["upsert", "upsert", "patch", "delete"]), f"push {number}"
    fields = {"upsert": {"v": text, "w": text}, "patch": {"w": text}, "delete": {}}[operation]
    return operation, [{"id": key, **fields} for key in chance.sample(range(300), 12)]


def _plain_file(chance, number):
    return [{"id": key, "v": f"file {number}", "w": None} for key in chance.sample(range(300), 12)]


def _large_rows(chance, number, count, **fields):
    """The sequences grow, but overlap so far that many records are stale."""
    keys = chance.sample(range(LARGE_KEYS + 20_000), count)
    return [{"id": key, "seq": number + chance.randrange(-50, 200)} | fields for key in keys]


def _push_large(chance, number):
    operation = chance.choice(["patch", "delete"])
    return operation, _large_rows(
        chance, number, 300, **{"patch": {"w": str(number)}}.get(operation, {})
    )


def _push_totals(chance, number):
    operation = chance.choices(["upsert", "patch", "delete", "truncate"], [30, 15, 5, 6])[0]
    rows = [{"id": key} for key in chance.choices(range(200), k=12 * (operation != "truncate"))]
    for row in rows if operation != "delete" else ():
        row |= {"clicks": chance.randint(1, 9), "top": chance.randrange(number + 1)}
        row |= {"crm_at": number - chance.randrange(40), "name": f"push {number}"}
    return operation, rows


def _push_history(chance, number):
    operation = chance.choice(["upsert", "upsert", "upsert", "delete"])
    # The keys drift, so that no key has so many versions that the model is slow.
    keys = chance.choices(range(number // 10, number // 10 + 20), k=4)
    rows = [{"id": key, "seq": 100 * number - chance.randrange(2000)} for key in keys]
    return operation, [
        r | {"v": chance.choice("abc")} if operation == "upsert" else r for r in rows
    ]


def _export(chance, number):
    return [{"id": key, "v": chance.choice("aab")} for key in chance.sample(range(100), 85)]


SPECS = [
    Spec(
        name="plain",
        columns=["id", "v", "w"],
        model=Model,
        definition={"shards": 4},
        options={"target_row_num": 40, "history_retention": 15},
        push=_push_plain,
        file=_plain_file,
        is_released=True,
        is_followed=True,
    ),
    Spec(
        name="large",
        columns=["id", "seq", "v", "w"],
        model=lambda columns: Model(columns, ["seq"]),
        definition={"shards": 2, "sequence": "seq"},
        options={"target_row_num": 60_000},
        push=_push_large,
        file=lambda chance, number: _large_rows(
            chance, 2 * number, 4000, v=f"file {number}", w=None
        ),
        is_released=True,
    ),
    Spec(
        name="totals",
        columns=["id", "clicks", "top", "crm_at", "name"],
        model=lambda columns: CombiningModel(columns, (), _AGGREGATE, _GROUPS),
        definition={"shards": 2, "aggregate": _AGGREGATE, "sequence_groups": _GROUPS},
        push=_push_totals,
        is_followed=True,
    ),
    Spec(
        name="history",
        columns=["id", "seq", "v"],
        model=_History,
        definition={"shards": 2, "sequence": "seq", "scd2": True},
        options={"target_row_num": 2000},
        push=_push_history,
    ),
    Spec(
        name="export",
        columns=["id", "v"],
        model=Model,
        definition={"shards": 2, "deletion_vectors": False},
        file=_export,
        mode="sync",
    ),
    Spec(
        name=TOPIC,
        columns=["id", "clicks", "region"],
        model=lambda columns: CombiningModel(columns, (), {"clicks": "sum"}),
        definition={"shards": 2, "aggregate": {"clicks": "sum"}, "partition_by": "region"},
    ),
    Spec(name=MIRRORED, columns=["id", "v"], model=Model, definition={"shards": 2}),
]
