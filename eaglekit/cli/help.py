"""Commands whose help shows no value after a flag that takes none. Some releases of typer print `<bool>` there."""

from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup


def _without_values(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
        if isinstance(parameter, TyperArgument):  # its name says more than `<list[str]>`
            vars(parameter)["display_type_rich"] = lambda ctx: None
    return parameters


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_values(super().get_params(ctx))


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_values(super().get_params(ctx))
