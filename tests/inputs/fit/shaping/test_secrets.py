"""Hashing, and that no hashed or dropped value reaches a table's folder."""

import datetime as dt
import json
from dataclasses import replace
from decimal import Decimal

import pyarrow as pa
import pytest

from headrace import BadRows, IdempotencyConflict, InvalidInput, InvalidUsage, MissingColumn
from headrace.cluster.inbox import producing
from headrace.cluster.inbox.pushes import encode_push
from headrace.inputs.batch import Operation
from headrace.inputs.rows import batch_from_rows
from headrace.table.journals.fingerprint import fingerprint
from support.entrances import by_file, by_json_lines, create
from support.files import drop
from support.landing import Landing
from support.rig import Rig
from support.shaping import (
    ALL_ENTRANCES,
    HASH_KEY,
    column,
    digest,
    everything_in,
    stored,
)
from support.tables import open_view

SECRETS = {"rename": {"Mail": "email"}, "hash": "email", "drop": "ssn"}


def person(key, **more):
    return {"id": key, "Mail": "secret@example.com", "ssn": "secret-078", "v": "kept"} | more


def assert_keeps_no_secret(path, evidence):
    content = everything_in(path)
    assert evidence.encode() in content
    assert b"secret" not in content
    assert HASH_KEY.encode() not in content


@pytest.mark.parametrize("enter", ALL_ENTRANCES)
def test_no_row_or_reject_keeps_a_secret(path, enter):
    schema = pa.schema({"id": pa.int64(), "n": pa.int8()})
    table = create(path, schema=schema, derive={"last": "1 / (LENGTH(ssn) - 6)"}, **SECRETS)

    rejects = enter(path, [person(1, n=1), person(None), person(3, n=999), person(4, ssn="secret")])
    table.alter(types={"n": "long"})
    table.replay_rejects()

    assert len(rejects) == 3
    assert column(path, "email") == dict.fromkeys([1, 3], digest("secret@example.com"))
    assert_keeps_no_secret(path, "A replay cannot finish it")


def test_the_search_would_find_a_secret_in_a_row_or_a_reject(tmp_path):
    for name, key in {"row": 1, "reject": None}.items():
        create(tmp_path / name).upsert([person(key)], on_bad_rows="reject")

        assert b"secret" in everything_in(tmp_path / name)


@pytest.mark.parametrize(
    ("format", "name", "content", "evidence"),
    [
        ("auto", "csv", "id,n,ssn\n1,1,secret,more\n", "It has 4 fields"),
        ("auto", "csv", "1,secret,secret-078\n2,a,b\n", "lacks the key column"),
        ("auto", "csv", "1,secret,secret-078\n", "lacks the key column"),
        ("auto", "csv", "1,secret,secret\n2,a,b\n", "two columns of one name"),
        ("auto", "jsonl", '{"id": 1, "ssn": "secret\n{"id": 2, "n": 1}\n', "not valid JSON"),
        ("dms", "csv", "Op,id,n,ssn\nX,1,1,secret\n", "DMS's operations"),
        ("dms", "csv", "Op,id,n,ssn\nD,1,0,secret\n", "deletes nothing"),
        (
            "debezium",
            "jsonl",
            '{"op": "c", "after": {"id": 2, "n": 1}, "source": {}}\n'
            '{"op": "u", "before": {"id": 1, "ssn": "secret"}, "after": null, "source": {}}\n',
            "has no 'after' row",
        ),
    ],
)
def test_what_a_reader_rejects_keeps_no_secret(path, format, name, content, evidence):
    create(path, sequence="n", options={"format": format}, **SECRETS)

    assert by_file(path, name, content)

    assert_keeps_no_secret(path, evidence)


def test_a_refused_push_is_kept_without_its_secrets(redis_server, path):
    rig = Rig(redis_server, path, groups=2, **SECRETS)

    rig.wait(rig.client.upsert("t", [person(1), person(None)], on_bad_rows="reject"))
    with pytest.raises(BadRows):
        rig.wait(rig.client.upsert("t", [person(2), person(None)]))
    with pytest.raises(MissingColumn):
        rig.wait(rig.client.upsert("t", [{"ssn": "secret", "v": 1.5}]))

    assert json.loads(rig.rejects()[-1].record) == {"v": 1.5}
    assert_keeps_no_secret(path, "kept")


def test_a_push_cannot_say_that_it_is_shaped(redis_server, path, monkeypatch):
    rig = Rig(redis_server, path, **SECRETS)
    monkeypatch.setattr(producing, "encode_push", lambda b: encode_push(replace(b, is_shaped=True)))

    with pytest.raises(InvalidInput, match="shaped already"):
        rig.wait(rig.client.upsert("t", [person(1)]))

    assert_keeps_no_secret(path, "shaped already")


def test_a_fingerprint_confirms_no_guess_but_tells_results_apart(path):
    table = create(path, derive={"last": "RIGHT(ssn, 1)"}, **SECRETS)

    def of(record):
        batch = batch_from_rows([record], Operation.UPSERT, lambda: pa.schema([]))
        return fingerprint([batch], open_view(path).roles), fingerprint([batch])

    table.upsert([person(1)], idempotency_key="k")

    assert table.upsert([person(1)], idempotency_key="k").repeated
    for other in (person(1, Mail="other"), person(1, ssn="other")):
        with pytest.raises(IdempotencyConflict):
            table.upsert([other], idempotency_key="k")
    assert of(person(1))[0] == of(person(1, ssn="guess-8"))[0]
    assert of(person(1))[1].encode() not in everything_in(path)
    assert_keeps_no_secret(path, of(person(1))[0])


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("10", [10, 10.0, Decimal("10.00")]),
        ("1.5", [1.5, Decimal("1.50")]),
        ("0.0000001", [Decimal("1e-7")]),
        ("007", ["007", b"007"]),
        ("true", [True]),
        ("2026-03-01", [dt.date(2026, 3, 1)]),
        ("2026-03-01T10:00:00Z", [dt.datetime(2026, 3, 1, 10, tzinfo=dt.UTC)]),
        ("2026-03-01T10:00:00.5", [dt.datetime(2026, 3, 1, 10, 0, 0, 500_000)]),
    ],
)
def test_a_value_hashes_as_its_text_does(path, text, values):
    table = create(path, hash="v")

    by_file(path, "csv", f"id,v\n-1,{text}\n-2,\n")
    table.upsert([{"id": n, "v": value} for n, value in enumerate(values)])

    assert column(path, "v") == dict.fromkeys(range(-1, len(values)), digest(text)) | {-2: None}


def test_many_values_hash_as_a_few_do(path):
    cells = [None, *(f"é{n}" for n in range(1500))]

    create(path, hash="v").upsert(pa.table({"id": range(len(cells)), "v": cells}))

    assert column(path, "v") == {n: cell and digest(cell) for n, cell in enumerate(cells)}


def test_a_value_without_text_is_rejected_and_not_kept(path):
    create(path, hash="v")

    (reject,) = by_json_lines(path, [{"id": 1, "v": ["secret"]}, {"id": 2, "v": "a"}])

    assert_keeps_no_secret(path, reject.reason)


def test_a_hashed_key_is_given_plain_to_get_and_delete(path):
    table = create(path, key="email", hash="email")
    table.upsert([{"email": "a@b", "v": 1}, {"email": "c@d", "v": 2}])

    assert table.get({"email": "a@b"}) == {"email": digest("a@b"), "v": 1}
    assert table.get_many([{"email": "c@d"}, {"email": "x"}])["v"].to_pylist() == [2]
    assert table.delete([{"email": "a@b"}]).deleted == 1


@pytest.mark.parametrize(("key", "why"), [("", "is not set"), ("other", "is not the key")])
def test_files_wait_for_the_right_key(path, landing, monkeypatch, key, why):
    table = create(path, **SECRETS)
    drop(landing, "1.jsonl", [person(1)])
    monkeypatch.setenv("HEADRACE_HASH_KEY", key)

    with pytest.raises(InvalidUsage, match=why):
        table.upsert([person(2)])
    for _ in range(6):  # More often than a file may crash its worker.
        with pytest.raises(InvalidUsage, match=why):
            Landing(landing, path).run()
    monkeypatch.setenv("HEADRACE_HASH_KEY", HASH_KEY)
    Landing(landing, path).run()

    assert (set(stored(path)), table.rejects()) == ({1}, [])


def test_a_name_that_matches_no_column_is_not_passed_over(tmp_path):
    (notice,) = create(tmp_path / "a", drop="snn").upsert([{"id": 1, "ssn": 1}]).notices
    with pytest.raises(InvalidInput, match="only whole columns"):
        create(tmp_path / "b", drop="user.ssn").upsert([{"id": 1, "user": {"ssn": 1}}])

    assert "no column 'snn' to drop" in notice


def test_a_push_has_the_fingerprint_that_the_library_gives_it(redis_server, path):
    rig = Rig(redis_server, path, **SECRETS)

    rig.wait(rig.client.upsert("t", [person(1)], idempotency_key="k"))

    assert rig.table.upsert([person(1, ssn="other")], idempotency_key="k").repeated


@pytest.mark.parametrize("enter", ALL_ENTRANCES)
def test_spaces_around_a_name_do_not_hide_its_column(path, enter):
    create(path, rename={" Mail": "email"}, hash="email", drop=["ssn", "pin "])

    enter(path, [{"id": 1, "Mail ": "a@b", " ssn ": "123", "pin": "4"}])

    assert stored(path) == {1: {"id": 1, "email": digest("a@b")}}


def test_records_may_differ_in_the_spaces_around_a_secrets_name(path):
    rows = [{"id": 1, "email": "a", "ssn": 1}, {"id": 2, "email ": "b", "ssn ": 2}]

    create(path, hash="email", drop="ssn").upsert(rows)

    assert stored(path) == {n: {"id": n, "email": digest(text)} for n, text in enumerate("ab", 1)}


def test_a_patch_need_not_have_a_dropped_column(path):
    table = create(path, drop="password")
    table.upsert([{"id": 1, "password": "x", "password_at": 1}])

    assert not table.patch([{"id": 1, "password_at": 2, "note": "new"}]).notices


def test_a_field_in_a_list_cannot_be_dropped(path):
    with pytest.raises(InvalidInput, match="takes only whole columns"):
        create(path, drop="people.ssn").upsert([{"id": 1, "people": [{"ssn": "123"}]}])


def test_a_misspelling_in_a_later_step_is_noticed(path):
    table = create(path)
    table.upsert([{"id": 1}])
    table.alter(hash="emial")

    (notice,) = table.upsert([{"id": 2, "email": "a@b"}]).notices

    assert "no column 'emial' to hash; did you mean 'email'?" in notice


def test_a_rename_that_leads_to_a_secret_cannot_just_end(path):
    table = create(path, rename={"Mail": "email"}, hash="email")

    for rename in ({"Nr": "id"}, {"Other": "email"}):
        with pytest.raises(InvalidUsage, match="'Mail' would no longer become 'email'"):
            table.alter(rename=rename)
    table.alter(rename={"Nr": "id"}, drop="Mail")
    table.upsert([{"Nr": 1, "Mail": "a@b"}])

    assert stored(path) == {1: {"id": 1}}
