"""`headrace rebalance`: plan a migration, and follow it."""

from dataclasses import asdict
from pathlib import Path

from headrace.cli.output import DONE, FAILED, counted, note, say, say_json, show_status
from headrace.cluster.rebalance.migration import Migration, MigrationProgress
from headrace.errors import InvalidUsage
from headrace.service.rebalancing import Rebalancer
from headrace.service.running import required_url

_MOVES_SHOWN = 20


def rebalance(
    action: str,
    groups: int | None,
    empty: int | None,
    strategy: str,
    redis_url: str | None,
    state_dir: str,
    *,
    as_json: bool,
) -> int:
    """The action is run, dry-run, status, cancel or resume."""
    if (groups is not None) + (empty is not None) + (action not in ("run", "dry-run")) != 1:
        raise InvalidUsage(
            "Give either --groups N, or one of --empty N, --status, --cancel and --resume."
        )
    cluster = Rebalancer(required_url(redis_url, Path(state_dir)))
    if groups is None and empty is None:
        begin = {"status": cluster.read, "cancel": cluster.cancel, "resume": cluster.resume}
        migration = begin[action]()
    else:
        plan, shards = (
            cluster.plan(groups, strategy) if groups else cluster.plan_to_empty(empty or 0)
        )
        tell = say if action == "dry-run" and not as_json else note
        tell(f"{counted(len(plan.moves), 'move')}, of {counted(shards, 'shard')}.")
        for move in plan.moves[: None if action == "dry-run" else _MOVES_SHOWN]:
            tell(f"  {move}")
        if action == "dry-run":
            if as_json:
                say_json(
                    {"target_groups": plan.target_groups, "moves": list(map(asdict, plan.moves))}
                )
            return DONE
        migration = cluster.start(plan)
    try:
        progress = migration.progress if action == "status" else _follow(cluster, migration)
    except KeyboardInterrupt:
        note("headrace: The migration goes on; follow it with --resume, or stop it with --cancel.")
        return FAILED
    say_json(asdict(progress)) if as_json else say(describe_migration(progress))
    return FAILED if progress.state == "cancelled" and action in ("run", "resume") else DONE


def describe_migration(progress: MigrationProgress) -> str:
    if progress.state == "idle":
        return "There has been no migration."
    done = f"{progress.completed:,} of {counted(len(progress.moves), 'move')} done"
    if progress.state == "running":
        return f"Migrating, {done}. Now {progress.moves[progress.completed]}: {progress.phase}."
    outcome = {"completed": "is complete", "cancelled": "was cancelled", "failed": "failed"}
    rest = "" if progress.state == "completed" else " 'headrace rebalance --resume' carries on."
    cause = f" {progress.error}" if progress.error else ""
    return f"The migration {outcome[progress.state]}, with {done}.{cause}{rest}"


def _follow(cluster: Rebalancer, migration: Migration) -> MigrationProgress:
    told = migration.completed
    for progress in cluster.follow(migration):
        for number in range(told, progress.completed):
            note(f"Moved {progress.moves[number]} ({number + 1} of {len(progress.moves)}).")
        told = progress.completed
        show_status(describe_migration(progress) if progress.state == "running" else "")
    return progress
