"""The `attn-hal` command. Each subcommand is a module, and imports what is slow only when it runs."""

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _root() -> None:
    """Attention kernels for LLM serving, on every device."""


def main() -> None:
    app(prog_name="attn-hal")
