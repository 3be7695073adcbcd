"""What programs can depend on, read from whichever eaglekit is installed."""

import dataclasses
import inspect

import typer.main
import yaml

import eaglekit
from eaglekit.cli.main import app

RESULTS = ("Acceptance", "Finding", "Report")


def _commands(command, name=""):
    children = getattr(command, "commands", {})
    if not children:
        yield name, command
    for child, value in children.items():
        yield from _commands(value, f"{name} {child}".strip())


def flags():
    """By command. Positional arguments are left out: the stored commands show their order."""
    return {
        name: sorted(flag for parameter in command.params for flag in parameter.opts if flag.startswith("-"))
        for name, command in _commands(typer.main.get_command(app))
    }


def _parameters(function):
    return {
        name: {
            "position": place if each.kind is each.POSITIONAL_OR_KEYWORD else None,
            "required": each.default is each.empty,
        }
        for place, (name, each) in enumerate(inspect.signature(function).parameters.items())
    }


def signatures():
    """Of every public function, and of the records that callers build. They only read the others."""
    values = {name: getattr(eaglekit, name) for name in eaglekit.__all__ if name not in RESULTS}
    return {
        name: _parameters(value)
        for name, value in values.items()
        if inspect.isfunction(value) or dataclasses.is_dataclass(value)
    }


def describe(action):
    """`action` is the path of action.yml."""
    metadata = yaml.safe_load(action.read_text())
    return {
        "names": sorted(eaglekit.__all__),
        "signatures": signatures(),
        "flags": flags(),
        "codes": {code.name: code.value for code in eaglekit.Code},
        "action": {key: sorted(metadata[key]) for key in ("inputs", "outputs")},
    }
