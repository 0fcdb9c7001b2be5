"""`headrace check`: what `up` would change or refuse."""

from headrace.cli.output import DONE, WRONG_USAGE, counted, note, say, say_json
from headrace.service.configuration.preview import check_config


def check(file: str, redis_url: str | None, state_dir: str | None, *, as_json: bool) -> int:
    found = check_config(file, redis_url=redis_url, state_dir=state_dir)
    if as_json:
        say_json(vars(found))
    else:
        for name, changes in found.changes.items():
            say(f"{name}: would {'; '.join(changes)}.")
        for name, warnings in found.warnings.items():
            for warning in warnings:
                say(f"{name}: {warning}")
        if found.unchanged:
            say(f"{counted(len(found.unchanged), 'table')} would stay as before.")
        for mistake in found.mistakes:
            note(f"headrace: {mistake}")
    return WRONG_USAGE if found.mistakes else DONE
