"""What `doctor` and `check` share: their options, and errors in them or in the environment."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import torch
import typer

from attn_hal.detect import visible_devices
from attn_hal.hal.ops import Op
from attn_hal.hal.policy import current
from attn_hal.hal.settings import device_info, require_known

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")]
Devices = Annotated[
    list[str] | None, typer.Option("--device", "-d", help="As in 'cpu' or 'cuda:1'. Default: one of each model.")
]


@contextmanager
def usage_errors() -> Iterator[None]:
    """A bad option or ATTN_HAL_* variable ends the command with its message and status 2."""
    try:
        current.get().named(Op.KVCACHE)  # It reads and checks the variables.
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
