"""The `attn-hal` command. Each subcommand is a function in the module of its name."""

import importlib
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from attn_hal import __version__

_SUMMARIES = {
    "doctor": "Show the devices, the providers, and who serves each typical call.",
    "check": "Check this machine's providers against a float64 oracle.",
    "bench": "Time every usable provider beside its peers.",
    "tune": "Measure one model on this chip, and write a profile of what is fastest.",
    "run": "Run a command with attn-hal in place of its attention packages.",
}
# `run` leaves the rest of the line to the command that it starts.
_CONTEXTS = {"run": {"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}}
_STYLE: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False}


class _LazyGroup(TyperGroup):
    """Imports only the subcommand that runs, since torch takes seconds and `--help` and `run` don't need it."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if name is not None:
            single = typer.Typer(**_STYLE)
            function = getattr(importlib.import_module(f"{__name__}.{name}"), name)
            single.command(name, context_settings=_CONTEXTS.get(name))(function)
            command = typer.main.get_command(single)
        return name, command, rest


app = typer.Typer(
    cls=_LazyGroup, help="Attention kernels for LLM serving, on every device.", no_args_is_help=True, **_STYLE
)
for _name, _summary in _SUMMARIES.items():
    app.command(_name, help=_summary)(lambda: None)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"attn-hal {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="attn-hal")
