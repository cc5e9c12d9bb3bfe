"""The one error of our own. Malformed calls raise ValueError or TypeError."""

from collections.abc import Mapping, Sequence


def format_refusals(refusals: Mapping[str, Sequence[str]]) -> str:
    """One indented line per provider."""
    return "".join(f"\n  {name}: {'; '.join(reasons)}" for name, reasons in refusals.items())


class UnsupportedError(RuntimeError):
    """The call is well formed, but nothing here can serve it. `refusals` has each provider's reasons."""

    def __init__(self, message: str, refusals: Mapping[str, Sequence[str]] | None = None) -> None:
        self.refusals = {name: list(reasons) for name, reasons in (refusals or {}).items()}
        super().__init__(message + format_refusals(self.refusals))
