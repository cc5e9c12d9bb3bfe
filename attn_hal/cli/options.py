"""What the subcommands share: options, and errors in them or in the environment."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import torch
import typer

from attn_hal.detect import visible_devices
from attn_hal.hal import profile
from attn_hal.hal.ops import Op
from attn_hal.hal.policy import current
from attn_hal.hal.settings import device_info, require_known, settings

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")]
Devices = Annotated[
    list[str] | None, typer.Option("--device", "-d", help="As in 'cpu' or 'cuda:1'. Default: one of each model.")
]
MODEL_HELP = "A model's folder, its config.json, or its name on the Hugging Face hub."
Model = Annotated[str | None, typer.Option(help=f"{MODEL_HELP} Its own layers are used.")]
Ranks = Annotated[int | None, typer.Option("--tp", min=1, help="The model's tensor-parallel ranks. Default: 1.")]
PageSize = Annotated[int | None, typer.Option(min=1, max=4096, help="Of the model's cache. Default: 1, as in SGLang.")]


def require_model(model: str | None, ranks: int | None, page_size: int | None) -> None:
    if model is None and (ranks or page_size):
        raise ValueError("--tp and --page-size have no meaning without --model")


@contextmanager
def usage_errors() -> Iterator[None]:
    """A bad option or ATTN_HAL_* variable ends the command with its message and status 2."""
    try:
        current.get().named(Op.KVCACHE)  # It reads and checks the variables.
        if path := settings().profile:
            profile.read(path)
        yield
    except ValueError as error:
        typer.echo(f"attn-hal: {error}", err=True)
        raise typer.Exit(2) from None


def pick_devices(names: list[str] | None) -> list[torch.device]:
    visible = {str(device): device for device in visible_devices()}
    if not names:
        firsts = {device_info(device): device for device in reversed(visible.values())}
        return [device for device in visible.values() if device in firsts.values()]
    names = [f"{name}:0" if f"{name}:0" in visible else name for name in map(str.lower, names)]
    require_known("--device", names, visible)
    return [visible[name] for name in dict.fromkeys(names)]
