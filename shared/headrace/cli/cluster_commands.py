"""The commands that run and steer a cluster. Each imports its work only when it runs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from headrace.cli.flags import (
    config_argument,
    group_count_flag,
    groups_flag,
    json_flag,
    redis_flag,
    state_dir_flag,
    state_dir_if_given,
)
from headrace.cli.output import DONE, FAILED, note, say
from headrace.cluster.core.transport.settings import GROUPS_MAX
from headrace.cluster.rebalance.planning import STRATEGIES
from headrace.errors import InvalidUsage
from headrace.service.supervision.stopping import StopRequest


@click.command()
@config_argument
@groups_flag
@redis_flag
@state_dir_flag
def up(config: str, groups: int | None, redis_url: str | None, state_dir: str) -> int:
    """Serve the tables of CONFIG (headrace.toml), from folders, producers and databases.

    Starts Redis, Celery workers, beat and Flower, and runs until Ctrl-C.

    \b
    The least that CONFIG needs:
      [tables.orders]
      path = "lake/orders"
      key = ["id"]
    """
    stop = StopRequest()
    from headrace.cli.commands.cluster.reporting import TerminalReporter
    from headrace.service.declared import run_cluster

    given = state_dir_if_given(state_dir)
    run_cluster(
        config, stop, TerminalReporter(), groups=groups, redis_url=redis_url, state_dir=given
    )
    return DONE


@click.command()
@config_argument
@redis_flag
@state_dir_flag
@json_flag
def check(config: str, redis_url: str | None, state_dir: str, as_json: bool) -> int:
    """Say what serving CONFIG (headrace.toml) would change or refuse. It changes nothing."""
    from headrace.cli.commands.cluster.check import check

    return check(config, redis_url, state_dir_if_given(state_dir), as_json=as_json)


@click.command()
@click.option(
    "--group",
    type=click.IntRange(0, GROUPS_MAX - 1),
    metavar="N",
    help="Serve this group, or stand by for it.  [default: 0]",
)
@click.option(
    "--maintenance", is_flag=True, help="Compact, checkpoint, vacuum and refresh instead."
)
@click.option("--standby", is_flag=True, help="Take over any group whose worker dies.")
@redis_flag
@state_dir_flag
def worker(
    group: int | None, maintenance: bool, standby: bool, redis_url: str | None, state_dir: str
) -> int:
    """Run one worker of a cluster. It needs Redis, and the tables' storage."""
    from headrace.service.processes import run_worker

    if (group is not None) + maintenance + standby > 1:
        raise InvalidUsage("Give only one of --group, --maintenance and --standby.")
    role = "maintenance" if maintenance else "standby" if standby else str(group or 0)
    run_worker(role, redis_url, Path(state_dir), note)
    return DONE


@click.command()
@config_argument
@group_count_flag("Spread a new table's shards over N groups.")
@redis_flag
@state_dir_flag
def beat(config: str, groups: int | None, redis_url: str | None, state_dir: str) -> int:
    """Register the tables of CONFIG (headrace.toml), and send the workers what is due."""
    stop = StopRequest()
    from headrace.cli.commands.cluster.reporting import TerminalReporter
    from headrace.service.declared import run_beat

    given = state_dir_if_given(state_dir)
    run_beat(config, stop, TerminalReporter(), groups=groups, redis_url=redis_url, state_dir=given)
    return DONE


@click.command()
@config_argument
@redis_flag
@state_dir_flag
def feed(config: str, redis_url: str | None, state_dir: str) -> int:
    """Publish the subscriptions of CONFIG (headrace.toml). A second one stands by."""
    from headrace.cli.commands.cluster.reporting import TerminalReporter
    from headrace.service.declared import run_feeds

    run_feeds(
        config, TerminalReporter(), redis_url=redis_url, state_dir=state_dir_if_given(state_dir)
    )
    return DONE


@click.command()
@click.option("--address", metavar="HOST", help="Where to listen.  [default: 127.0.0.1]")
@click.option(
    "--port",
    type=click.IntRange(1, 65_535),
    metavar="N",
    help="[default: 5555, or the next free one]",
)
@redis_flag
@state_dir_flag
def flower(address: str | None, port: int | None, redis_url: str | None, state_dir: str) -> int:
    """Show the cluster's workers and tasks in a browser, and serve its Prometheus metrics.

    The password is HEADRACE_FLOWER_PASSWORD, or else one that is generated in the state folder.
    """
    from headrace.service.processes import run_flower

    run_flower(address, port, redis_url, Path(state_dir), note)
    return DONE


@click.command()
@click.argument(
    "role", type=click.Choice(["worker", "beat", "flower", "feed", "reader"]), required=False
)
@redis_flag
@state_dir_flag
def health(role: str | None, redis_url: str | None, state_dir: str) -> int:
    """Exit with 0 if a part on this machine is alive and reaches Redis. For containers."""
    from headrace.service.processes import live_roles

    if not (roles := live_roles(role, redis_url, Path(state_dir))):
        note(f"headrace: No {role or 'part'} on this machine has reported to Redis lately.")
        return FAILED
    say(f"Alive: {', '.join(roles)}.")
    return DONE


@click.command()
@click.argument("table", required=False)
@click.option("--watch", is_flag=True, help="Show it again every second, until Ctrl-C.")
@click.option("--check", is_flag=True, help="Exit with 1 if anything is stale or failing.")
@redis_flag
@state_dir_flag
@json_flag
def status(
    table: str | None,
    watch: bool,
    check: bool,
    redis_url: str | None,
    state_dir: str,
    as_json: bool,
) -> int:
    """Show each served table's freshness, backlog, rejects and routing.

    With the path of a TABLE, which need not be served, also draw how full each bucket is.
    """
    show: Callable[[], int]
    if check and (watch or table is not None):
        raise InvalidUsage("--check is for one look at the whole cluster; give it alone.")
    if table is None:
        from headrace.cli.commands.cluster.cluster_status import print_cluster

        show = partial(print_cluster, redis_url, state_dir, as_json=as_json, checks=check)
    else:
        from headrace.cli.commands.status import print_status

        show = partial(print_status, table, redis_url, state_dir, as_json=as_json)
    if not watch:
        return show()
    from headrace.cli.commands.cluster.cluster_status import keep_showing

    return keep_showing(show, as_json=as_json)


@click.command()
@group_count_flag("Spread the shards over groups 0 to N-1.")
@click.option(
    "--strategy",
    type=click.Choice(STRATEGIES),
    default="modulo",
    show_default=True,
    help="Shard i goes to group i % N; or few move, to even out the counts or the measured load.",
)
@click.option(
    "--empty",
    type=click.IntRange(0, GROUPS_MAX - 1),
    metavar="N",
    help="Instead, move this group's shards to the other live groups.",
)
@click.option("--dry-run", is_flag=True, help="Only show the plan.")
@click.option("--status", is_flag=True, help="Show the running or last migration.")
@click.option("--cancel", is_flag=True, help="Stop the migration, keeping the completed moves.")
@click.option("--resume", is_flag=True, help="Carry on with the last migration, and follow it.")
@redis_flag
@state_dir_flag
@json_flag
def rebalance(
    groups: int | None,
    empty: int | None,
    strategy: str,
    redis_url: str | None,
    state_dir: str,
    as_json: bool,
    **actions: bool,
) -> int:
    """Move shards between groups, while writes go on. Returns when it is done.

    \b
    Example:
      headrace worker --group 2 &
      headrace rebalance --groups 3
    """
    from headrace.cli.commands.cluster.rebalance import rebalance

    asked = [name.replace("_", "-") for name, is_on in actions.items() if is_on]
    action, *others = asked or ["run"]
    if others:
        raise InvalidUsage(f"--{action} and --{others[0]} do not go together; give one.")
    return rebalance(action, groups, empty, strategy, redis_url, state_dir, as_json=as_json)


@click.command()
@click.argument("table")
@click.option("--shards", type=int, required=True, metavar="N", help="From 1 to 1,024.")
@click.option(
    "--rewrite/--no-rewrite",
    default=True,
    help="Afterwards move the rows into the new shards' buckets, or leave that to compaction.",
)
@json_flag
def reshard(table: str, shards: int, rewrite: bool, as_json: bool) -> int:
    """Change the number of TABLE's shards, while writes go on. Returns when it is done.

    A running cluster spreads the new shards over its groups. If it is cut off, run it again.

    \b
    Example:
      headrace reshard lake/orders --shards 8
    """
    from headrace.cli.commands.reshard import reshard_table

    return reshard_table(table, shards, rewrite=rewrite, as_json=as_json)


COMMANDS = [up, check, worker, beat, flower, feed, health, status, rebalance, reshard]
