"""The helper process of `parallel.py`. It reads a pickled list of (program, target), and touches no device."""

import contextlib
import os
import pickle
import sys

from attn_hal.fallbacks.triton import compat, parallel
from attn_hal.fallbacks.triton.program import compile_program


def main() -> None:
    jobs = pickle.load(sys.stdin.buffer)
    # Triton hashes its own library before its first compile. A look in the cache has that done once for all forks.
    token = parallel.wanted.set([])
    with contextlib.suppress(parallel.NotCompiled):
        compile_program(*jobs[0])
    parallel.wanted.reset(token)
    slowest_first, most = sorted(jobs, key=lambda job: not compat.is_gluon(job[0].function)), parallel.processes()
    # A pool would lose every kernel, or hang, when the compiler aborts on one.
    for started, job in enumerate(slowest_first):
        if started >= most:
            os.wait()
        if os.fork() == 0:
            try:
                compile_program(*job)
            finally:
                os._exit(0)
    for _ in range(min(len(jobs), most)):
        os.wait()
    os._exit(0)  # Unloading torch would keep the caller waiting.


if __name__ == "__main__":
    main()
