"""Tells whether a call was served without Python."""

import sys
from pathlib import Path

import attn_hal

_ENTRIES = {"flash_attn.py", "flash_mla.py"}
_ON_THE_WAY = {"dispatch", "filled"}


def python_frames(run):
    """The results of `run()`, and the library's functions that it entered beyond the public one and `dispatch`."""
    names, root = [], str(Path(attn_hal.__file__).parent)

    def watch(frame, event, _):
        path, name = Path(frame.f_code.co_filename), frame.f_code.co_name
        public = str(path.parent) == root and path.name in _ENTRIES
        if event == "call" and str(path).startswith(root) and "conformance" not in path.parts and not public:
            names.append(name)

    sys.setprofile(watch)
    try:
        return run(), [name for name in names if name not in _ON_THE_WAY]
    finally:
        sys.setprofile(None)
