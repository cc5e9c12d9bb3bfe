"""Builds the CPU kernels. Without a C++17 compiler the install goes on, and `torch` serves in their place."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("fallbacks/native/csrc")
# No -march: each file in csrc/isa names its own instruction set, and the library chooses among them when it runs.
FLAGS = ["-std=c++17", "-O2", "-g0", "-ftree-vectorize", "-ffp-contract=fast", "-fno-math-errno"]
FLAGS += ["-fno-strict-aliasing", "-fvisibility=hidden", "-Wno-psabi"]


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """ctypes loads it, so it has no Python tag. The second dot keeps it from passing for a module."""
        return os.path.join(*fullname.split(".")) + ".cpu.so"

    def build_extensions(self) -> None:
        compile_serially = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: object) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_serially([source], **options)[0], sources))

        self.compiler.compile = compile_in_parallel
        super().build_extensions()


kernels = Extension(
    "attn_hal.fallbacks.native.kernels",
    sources=sorted(path.as_posix() for path in SOURCES.rglob("*.cpp")),
    depends=sorted(path.as_posix() for path in SOURCES.rglob("*.h")),
    extra_compile_args=FLAGS,
    language="c++",
    optional=True,
    py_limited_api=True,
)

setup(ext_modules=[kernels], cmdclass={"build_ext": BuildKernels}, options={"bdist_wheel": {"py_limited_api": "cp310"}})
