"""`attn-hal run`: a command with attn_hal installed in every Python process that it starts."""

import os
import re
import signal
from typing import Annotated, NoReturn

import typer

from attn_hal.engines.dropin import unreached
from attn_hal.engines.install import FLASH_ATTN_MARK, python_path_that_installs

# As a shell reports them.
_CANNOT_EXECUTE, _NOT_FOUND = 126, 127


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND [ARGS]...", help="The engine's launch command.")],
    flash_attn: Annotated[
        bool, typer.Option("--flash-attn", help="Stand in for flash_attn and flash_attn_interface too.")
    ] = False,
) -> None:
    """Run a command, such as SGLang's server, with attn-hal in place of its attention packages."""
    option = _option_that_skips_start_up(command)
    if option:
        _fail(f"{command[0]} {option} ignores PYTHONPATH or sitecustomize, by which attn-hal is installed", 2)
    # Python ignores these, and the command would inherit that.
    for name in ("SIGPIPE", "SIGXFSZ"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    unreached.watch()
    if flash_attn:
        os.environ[FLASH_ATTN_MARK] = "1"
    try:
        # The command takes over this process, so its signals and exit status need no relay.
        os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": python_path_that_installs()})
    except (FileNotFoundError, ValueError):
        _fail(f"{command[0]}: command not found", _NOT_FOUND)
    except OSError as error:
        _fail(f"{command[0]}: {error.strerror}", _CANNOT_EXECUTE)


def _option_that_skips_start_up(command: list[str]) -> str | None:
    if not re.fullmatch(r"python[\d.]*", os.path.basename(command[0])):
        return None
    arguments = iter(command[1:])
    for argument in arguments:
        options = re.match(r"-([^cmWX-]*)([cmWX]?)(.*)", argument)
        if options is None:
            break
        flags, takes_value, value = options.groups()
        if set(flags) & set("EIS"):
            return argument
        if takes_value in ("c", "m"):
            break
        if takes_value and not value:
            next(arguments, None)
    return None


def _fail(message: str, status: int) -> NoReturn:
    typer.echo(f"attn-hal run: {message}", err=True)
    raise typer.Exit(status)
