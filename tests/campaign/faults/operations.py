"""What an operator does to a running cluster. These are not counted as faults."""

from campaign.tables import MIRRORED

_VALUES = {
    "compact_min_files": [3, 5, 8],
    "checkpoint_interval": [15, 25, 40],
    "patch_cache": [False, True],
    "log_compact_interval": [3, 10],
}


def reshard(scene):
    """It runs while the next faults strike, and the last one may not have ended."""
    cluster, chance = scene.cluster, scene.chance
    table = chance.choice([name for name in cluster.specs if name != MIRRORED])
    flags = "--shards", chance.randint(2, 4), chance.choice(["--rewrite", "--no-rewrite"])
    if not (operator := cluster.parts["operator"]).boots or operator.status is not None:
        cluster.run("operator", "reshard", cluster.url(table), *flags, restarts=False)


def reconfigure(scene):
    """Change an option, and add or take out a table that has a mistake or none."""
    cluster, chance = scene.cluster, scene.chance
    table, option = chance.choice(list(cluster.specs)), chance.choice(list(_VALUES))
    cluster.options[table][option] = chance.choice(_VALUES[option])
    extra = {"path": cluster.lake.url("extra"), "key": "id"}
    mistaken = extra | {"options": {"compact_min_files": "many"}}
    cluster.more_config = chance.choice([{}, {"extra": extra}, {"extra": mistaken}])
    cluster.reconfigure()
    for host in cluster.readers if table == MIRRORED else ():  # They read the file only once.
        host.reboot()
