"""Print the interface that the importable Headrace declares, as JSON: each subject's facts."""

import dataclasses
import inspect
import json
import os
import re
from pathlib import Path
from types import NoneType, UnionType
from typing import Union, get_args, get_origin, get_type_hints

import click

import headrace
from headrace.cli.main import headrace as command_group
from headrace.options import Options

try:
    from headrace.cluster.worker.group import Group
    from headrace.service.configuration import sections
except ModuleNotFoundError:  # The release has them elsewhere.
    from headrace.cluster.group import Group

    from headrace.cli import config

    sections = None

PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__next__", "__bool__"}
BETWEEN_PARTS = {
    "HEADRACE_PART",
    "HEADRACE_HELD_GROUP",
    "HEADRACE_NODE",
    "HEADRACE_REBALANCE_SECONDS",
    "HEADRACE_MAINTENANCE_ON_DEMAND",
    "HEADRACE_SINK",
    "HEADRACE_FLOWER_ADDRESS",
}


def library():
    yield "headrace", [f"exports {name}" for name in headrace.__all__]
    for name in headrace.__all__:
        value = getattr(headrace, name)
        if not inspect.isclass(value):
            yield f"{name}()", arguments(value)
        elif issubclass(value, Exception):
            bases = (base.__name__ for base in value.__mro__[1:])
            yield (
                name,
                [f"is a {base}" for base in bases if base in [*headrace.__all__, "Exception"]],
            )
        else:
            yield from members(name, value)


def members(name, cls):
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    public = [n for n in dir(cls) if (n[0] != "_" or n in PROTOCOLS) and n not in fields]
    methods = [n for n in public if callable(getattr(cls, n))]
    facts = [f"field {n}" for n in fields if n[0] != "_"]
    yield name, facts + [f"{'method' if n in methods else 'property'} {n}" for n in public]
    if fields:
        yield f"{name}()", arguments(cls)
    for method in (n for n in methods if n not in PROTOCOLS):
        yield f"{name}.{method}()", arguments(getattr(cls, method))


def arguments(function):
    given = inspect.signature(function).parameters.values()
    facts = []
    for place, each in enumerate((p for p in given if p.name != "self" and p.name[0] != "_"), 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        if each.kind is not each.KEYWORD_ONLY:
            facts.append(f"argument {place} is {each.name}")
        if each.kind is not each.POSITIONAL_ONLY:
            facts.append(f"keyword {each.name}")
        is_required = each.default is each.empty
        facts.append(f"requires {each.name}" if is_required else f"{each.name} = {each.default!r}")
    return facts


def commands():
    for name, command in {"": command_group, **command_group.commands}.items():
        facts = []
        for place, each in enumerate(p for p in command.params if isinstance(p, click.Argument)):
            facts.append(f"argument {place + 1} is {each.name}{'...' * (each.nargs == -1)}")
        for each in command.params:
            info, label = each.to_info_dict(), each.opts[0]
            if isinstance(each, click.Option):
                value = "" if each.is_flag else " VALUE"
                facts += [flag + value for flag in each.opts + each.secondary_opts]
            facts += [f"{label} may be {choice}" for choice in info["type"].get("choices", ())]
            facts += [f"{label} repeats"] * each.multiple
            facts += [f"{label} reads {each.envvar}"] * bool(each.envvar)
            facts += [f"requires {label}"] * each.required
            if info["default"] not in (None, False):
                facts.append(f"{label} = {info['default']!r}")
        yield f"$ headrace {name}".strip(), facts


def config_sections():
    """Yield each section's keys, with the plain types that each may have."""
    if sections is None:
        for keys in (config._TOP, config._FLOWER, config._TABLE, config._SINK):
            yield {key: kind if type(kind) is tuple else [kind] for key, kind in keys.items()}
        return
    for name in ("Top", "Flower", "Table", "Subscription"):
        hints = get_type_hints(getattr(sections, f"{name}Section"))
        yield {key: plain_types(hint) for key, hint in hints.items()}


def plain_types(hint):
    choices = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    return [get_origin(choice) or choice for choice in choices if choice is not NoneType]


def settings():
    yield "options", [f"{name} = {value!r}" for name, value in vars(Options()).items()]
    headers = ["", " [flower]", " [tables.NAME]", " [subscriptions.NAME]"]
    for section, kinds in zip(headers, config_sections(), strict=True):
        facts = [f"{key} may be a {kind.__name__}" for key in kinds for kind in kinds[key]]
        yield f"headrace.toml{section}", facts
    source = "".join(file.read_text() for file in Path(headrace.__file__).parent.rglob("*.py"))
    variables = re.findall(r'"(HEADRACE_\w+|XDG_CACHE_HOME|MALLOC_ARENA_MAX)"', source)
    yield "environment", sorted(set(variables) - BETWEEN_PARTS)


def tasks():
    os.environ["HEADRACE_REDIS_URL"] = "redis://127.0.0.1:1/0"  # Nothing connects to it.
    from headrace_workers.app import app

    # The push tasks pass their keywords on.
    keywords = [f for f in arguments(Group.accept) if not f.startswith(("argument", "requires"))]
    for name, task in sorted(app.tasks.items()):
        if name.startswith("headrace."):
            is_push = "keywords" in inspect.signature(task.run).parameters
            yield f"task {name}", arguments(task.run) + keywords * is_push


if __name__ == "__main__":
    print(json.dumps(dict([*library(), *commands(), *settings(), *tasks()])))
