"""Checks of lengths, offsets and page numbers. They read tensors on the host."""

from attn_hal.hal.request import Request


def check_indices(request: Request) -> None:
    """Raise ValueError, naming the argument, if the request would reach outside a tensor."""
