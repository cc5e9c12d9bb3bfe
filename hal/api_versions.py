"""What each version of the plug-in interface has.

A plug-in may declare `frozenset(Feature) - ...`, which also takes in members that were added after it was written.
"""

from attn_hal.hal.ops import Feature, Op

# The last op and the last feature of each version. New members go last, under a new version.
_LAST: dict[int, tuple[Op, Feature]] = {1: (Op.MERGE, Feature.BATCH_INVARIANT), 2: (Op.TOPK, Feature.MXFP4)}


def version_of(member: Op | Feature) -> int:
    """The first version that has it."""
    members: list[Op | Feature] = list(type(member))
    known = (
        version for version, last in _LAST.items() if any(each in last for each in members[members.index(member) :])
    )
    return next(known)
