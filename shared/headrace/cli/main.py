"""The `headrace` command: it gathers the others, and turns errors into exit statuses."""

import io
import os
import sys

import click

from headrace.cli import (
    cluster_commands,
    history_commands,
    row_commands,
    source_commands,
    table_commands,
)
from headrace.cli.output import FAILED, WRONG_USAGE, note
from headrace.errors import HeadraceError, InvalidUsage
from headrace.own_process import tune_process


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 done, 1 failed, 2 wrong usage, 3 done with rejects.",
)
@click.version_option(package_name="headrace", message="headrace %(version)s")
def headrace() -> None:
    """Keep Delta Lake tables up to date by primary key.

    \b
    Start with:
      headrace run landing lake/orders --key id --once
      headrace cat lake/orders
    """


_MODULES = row_commands, source_commands, history_commands, table_commands, cluster_commands
for command in (command for module in _MODULES for command in module.COMMANDS):
    # Click would cut a summary off at the terminal's edge, instead of wrapping it.
    command.short_help = command.get_short_help_str(limit=200)
    headrace.add_command(command)


def main() -> None:
    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Data that is piped on is UTF-8. A terminal gets escapes for what it cannot show.
        sys.stdout.reconfigure(
            encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace"
        )
    try:
        exit_status = headrace.main(prog_name="headrace", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        exit_status = WRONG_USAGE
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "headrace"
        note(f"headrace: {' '.join(error.format_message().split())} (See '{command} --help'.)")
        exit_status = WRONG_USAGE
    except HeadraceError as error:
        note(f"headrace: {error}")
        exit_status = WRONG_USAGE if isinstance(error, InvalidUsage) else FAILED
    except click.Abort:
        note("headrace: Interrupted.")
        exit_status = FAILED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            note(f"headrace: {error}")
        # Python flushes standard output again as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_status = FAILED
    sys.exit(exit_status)
