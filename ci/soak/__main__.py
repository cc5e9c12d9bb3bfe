"""Each command prints as it goes, and ends with status 1 if anything was wrong."""

import typer

from ci.soak.generated import generated
from ci.soak.long_sequences import long_sequences
from ci.soak.memory import memory
from ci.soak.repeats import repeats

if __name__ == "__main__":
    app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    for command in (generated, repeats, memory, long_sequences):
        app.command()(command)
    app()
