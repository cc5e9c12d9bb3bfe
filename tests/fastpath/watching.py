"""Tells whether a call was served without Python."""

import sys
from pathlib import Path

import attn_hal

_ON_THE_WAY = {"dispatch", "refuse_tracers", "active_tracer", "serve", "guarded", "<listcomp>"}


def python_frames(run):
    """The results of `run()`, and the library's functions that it entered beyond the public one and `dispatch`."""
    names, root = [], str(Path(attn_hal.__file__).parent)

    def watch(frame, event, _):
        path, name = Path(frame.f_code.co_filename), frame.f_code.co_name
        public = "dialects" in path.parts
        if event == "call" and str(path).startswith(root) and "conformance" not in path.parts and not public:
            names.append(name)

    sys.setprofile(watch)
    try:
        return run(), [name for name in names if name not in _ON_THE_WAY]
    finally:
        sys.setprofile(None)
