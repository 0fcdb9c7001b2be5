"""`headrace seek`: move a table's position in a topic."""

from headrace.cli.output import DONE, counted, say, say_json
from headrace.cli.tables import open_table
from headrace.sources.kafka.opening import seek_topic


def seek(table: str, url: str, to: str, *, force: bool, as_json: bool) -> int:
    view = open_table(table)
    sought = seek_topic(view, url, to, force=force, how_to_force="add --force")
    if as_json:
        say_json(sought._asdict())
    else:
        skipped, repeated = counted(sought.skipped, "offset"), f"{sought.repeated:,}"
        say(f"The table passes over {skipped}, and reads {repeated} again.")
    return DONE
