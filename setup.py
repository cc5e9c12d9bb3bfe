"""Builds the CPU kernels and the fast path for repeated calls. Without a C++17 compiler the install goes on."""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = "attn_hal.fallbacks.native.kernels"
# No -march: each file in csrc/isa names its own instruction set, and the library chooses among them when it runs.
FLAGS = ["-std=c++17", "-O2", "-g0", "-ftree-vectorize", "-ffp-contract=fast", "-fno-math-errno"]
FLAGS += ["-fno-strict-aliasing", "-fvisibility=hidden", "-Wno-psabi"]
FLAGS += shlex.split(os.environ.get("CXXFLAGS", ""))  # Last, so that they win.


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """ctypes loads the kernels, so they have no Python tag. The second dot keeps them from passing for a module."""
        if not KERNELS.endswith(fullname):
            return super().get_ext_filename(fullname)
        return os.path.join(*fullname.split(".")) + ".cpu.so"

    def build_extensions(self) -> None:
        compile_serially = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_serially([source], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extensions()


def extension(name: str, folder: str) -> Extension:
    sources, headers = (sorted(path.as_posix() for path in Path(folder).rglob(kind)) for kind in ("*.cpp", "*.h"))
    return Extension(
        name, sources, depends=headers, extra_compile_args=FLAGS, language="c++", optional=True, py_limited_api=True
    )


setup(
    ext_modules=[
        extension(KERNELS, "fallbacks/native/csrc"),
        extension("attn_hal.hal.fastpath._extension", "hal/fastpath/csrc"),
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
