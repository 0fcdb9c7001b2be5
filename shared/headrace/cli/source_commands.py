"""The commands for a database or a topic. Each imports its work only when it runs."""

import os
import sys
from typing import Any

import click

from headrace.cli.flags import (
    config_argument,
    groups_flag,
    json_flag,
    redis_flag,
    scd2_flag,
    set_flag,
    shards_flag,
    state_dir_flag,
    state_dir_if_given,
    vectors_flag,
)
from headrace.cli.output import DONE
from headrace.declaration import Declaration, DeclaredMerging
from headrace.errors import InvalidUsage
from headrace.service.supervision.stopping import StopRequest

_URL_VARIABLE = "HEADRACE_HIDDEN_URL"  # The command passes it only to itself.


@click.command()
@click.argument("url")
@click.argument("lake")
@click.option(
    "--tables",
    metavar="SCHEMA.TABLE,...",
    multiple=True,
    help="Only these tables, in whose names * stands for any text.  [default: all with a key]",
)
@click.option("--once", is_flag=True, help="Stop once all that is committed now is in the lake.")
@click.option("--remove", is_flag=True, help="Drop the slot and the publication. The tables stay.")
@click.option("--publication", metavar="NAME", help="Use this one, instead of making one.")
@click.option(
    "--max-retained-log",
    metavar="SIZE",
    help="Copy a table again rather than retain more of the server's log.  [default: 10GiB]",
)
@scd2_flag
@shards_flag
@vectors_flag
@set_flag
@groups_flag
@redis_flag
@state_dir_flag
@json_flag
def mirror(url: str, lake: str, tables: tuple[str, ...], remove: bool, **given: Any) -> int:
    """Copy the tables of the PostgreSQL database at URL to LAKE/SCHEMA/TABLE, and follow them.

    The password comes from the URL, PGPASSWORD or ~/.pgpass. Runs until Ctrl-C.

    \b
    Example:
      headrace mirror postgresql://shop@localhost/shop lake --once
    """
    from headrace.sources.postgres.settings import check_driver, declare_mirror

    url = os.environ.pop(_URL_VARIABLE, url)
    if remove and given["once"]:
        raise InvalidUsage("--once and --remove do not go together; give one.")
    every_table = Declaration(
        shards=given.pop("shards"),
        options=given.pop("options"),
        deletion_vectors=given.pop("deletion_vectors"),
        merging=DeclaredMerging(scd2=given.pop("scd2")),
    )
    declared = declare_mirror(
        url,
        lake,
        tables=[name.strip() for listed in tables for name in listed.split(",")] or None,
        publication=given.pop("publication"),
        max_retained_log=given.pop("max_retained_log"),
        declarations={"*": every_table},
    )
    check_driver()
    _hide_password(url)
    stop = None if remove else StopRequest()
    from headrace.cli.commands.cluster.mirror import mirror_database, remove_mirror

    if stop is None:
        return remove_mirror(declared, as_json=given["as_json"])
    return mirror_database(declared, stop, **given)


def _hide_password(url: str) -> None:
    """Start afresh with the password in the environment, since anyone can read a command line."""
    from headrace.sources.postgres.settings import without_secrets

    if (bare := without_secrets(url)) != url and url in sys.orig_argv:
        command = [sys.executable, *(bare if word == url else word for word in sys.orig_argv[1:])]
        os.execve(sys.executable, command, {**os.environ, _URL_VARIABLE: url})


@click.command()
@config_argument
@redis_flag
@state_dir_flag
def reader(config: str, redis_url: str | None, state_dir: str) -> int:
    """Read the sources of CONFIG (headrace.toml) for a cluster. A second one stands by."""
    from headrace.cli.commands.cluster.reporting import TerminalReporter
    from headrace.service.declared import run_readers

    run_readers(
        config, TerminalReporter(), redis_url=redis_url, state_dir=state_dir_if_given(state_dir)
    )
    return DONE


@click.command()
@click.argument("table")
@click.argument("topic")
@click.option(
    "--to",
    required=True,
    metavar="next|earliest|latest|TIME",
    help="With next, only what the topic no longer has is passed over.",
)
@click.option("--force", is_flag=True, help="Go back even if messages then count twice in a sum.")
@json_flag
def seek(table: str, topic: str, to: str, force: bool, as_json: bool) -> int:
    """Move the position of TABLE in a Kafka TOPIC. A running service goes on from there.

    \b
    Example:
      headrace seek lake/orders kafka://localhost:9092/orders --to 2026-03-01T09:00:00Z
    """
    from headrace.cli.commands.seek import seek

    return seek(table, topic, to, force=force, as_json=as_json)


COMMANDS = [mirror, reader, seek]
