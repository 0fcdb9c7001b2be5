"""A seeded mix of writes and changes of schema, in a thread, for a database that may be down."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg

SETUP = """
CREATE TYPE mood AS ENUM ('m0');
CREATE TABLE docs (id int PRIMARY KEY, body text, n int, m mood DEFAULT 'm0');
ALTER TABLE docs ALTER body SET STORAGE EXTERNAL;
CREATE TABLE parts (id int PRIMARY KEY, n int) PARTITION BY HASH (id);
CREATE TABLE parts0 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE parts1 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE TABLE plain (id int PRIMARY KEY, n int);
CREATE TABLE passing (id int PRIMARY KEY, n int);
"""
TABLES = ["docs", "parts", "plain", "passing"]

_WRITES = [
    "INSERT INTO {table} (id, n) SELECT i, {n} FROM generate_series({key}, {key} + 30) i "
    "ON CONFLICT (id) DO UPDATE SET n = excluded.n",
    "UPDATE {table} SET n = {n} WHERE id BETWEEN {key} AND {key} + 20",
    "UPDATE {table} SET id = {other} WHERE id = {key}",
    "DELETE FROM {table} WHERE id BETWEEN {key} AND {key} + 5",
    "UPDATE docs SET body = repeat(md5('{n}'), 100) WHERE id BETWEEN {key} AND {key} + 9",
    "UPDATE docs SET m = enum_last(m) WHERE id = {key}",
    "UPDATE {table} SET {column} = '{n}' WHERE id > {key}",
]
_CHANGES = [
    "ALTER TABLE {table} ADD {column} int",
    "ALTER TABLE {table} ADD {column} int DEFAULT {n}",
    "ALTER TABLE {table} DROP {column}",
    "ALTER TABLE {table} RENAME {column} TO c{small}",
    "ALTER TABLE {table} ALTER {column} DROP DEFAULT, ALTER {column} TYPE text",
    "ALTER TABLE {table} ALTER n TYPE bigint USING n + 1",
    "ALTER TABLE {table} ALTER id TYPE bigint",
    "ALTER TYPE mood ADD VALUE 'm{n}'",
    "ALTER TYPE mood RENAME VALUE 'm0' TO 'r{n}'",
    "TRUNCATE {table}",
    "TRUNCATE parts1",
    "DROP TABLE passing; CREATE TABLE passing (id int PRIMARY KEY, n int)",
]
_REFUSALS = psycopg.ProgrammingError, psycopg.IntegrityError, psycopg.DataError


@contextmanager
def mixed_load(url_of, seed, change_share=0.01):
    """Yield a list of the statements that have committed. `url_of` gives the primary's URL."""
    chance, committed, has_ended = random.Random(seed), [], threading.Event()

    def statement():
        return chance.choice(_CHANGES if chance.random() < change_share else _WRITES).format(
            table=chance.choice(TABLES),
            column=f"c{chance.randrange(3)}",
            small=chance.randrange(3),
            n=chance.randrange(10**6),
            key=chance.randrange(300),
            other=chance.randrange(400),
        )

    def run():
        while not has_ended.wait(0.05):
            with (
                suppress(psycopg.OperationalError),
                psycopg.connect(url_of(), autocommit=True) as db,
            ):
                while not has_ended.wait(0.01):
                    statements = [statement() for _ in range(chance.randint(1, 3))]
                    with suppress(*_REFUSALS):
                        db.execute("; ".join(statements))
                        committed.extend(statements)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield committed
        finally:
            has_ended.set()
        running.result()
