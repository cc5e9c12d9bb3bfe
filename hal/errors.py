"""The one error of our own, and our warnings. Malformed calls raise ValueError or TypeError."""

import inspect
import itertools
import traceback
import warnings
from collections.abc import Mapping, Sequence


def format_refusals(refusals: Mapping[str, Sequence[str]]) -> str:
    """One indented line per provider."""
    return "".join(f"\n  {name}: {'; '.join(reasons)}" for name, reasons in refusals.items())


class UnsupportedError(RuntimeError):
    """The call is well formed, but nothing here can serve it. `refusals` has each provider's reasons."""

    def __init__(self, message: str, refusals: Mapping[str, Sequence[str]] | None = None) -> None:
        self.refusals = {name: list(reasons) for name, reasons in (refusals or {}).items()}
        self.args = (message + format_refusals(self.refusals),)  # torch.compile cannot trace `super().__init__`.


def warn_caller(message: str) -> None:
    """Warn at the line that called into attn_hal."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    ours = itertools.takewhile(lambda frame: frame.f_globals.get("__name__", "").startswith("attn_hal."), frames)
    warnings.warn(message, stacklevel=len(list(ours)) + 1)
