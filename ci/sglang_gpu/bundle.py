"""SGLang's releases and the less common packages that they import, as three small archives."""

import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import Executor
from pathlib import Path

_VERSIONS = Path(__file__).parents[1] / "sglang_requirements"
_PACKAGES = {
    "common": """annotated-types anyio dill distro fastapi jiter jsonschema jsonschema-specifications loguru msgspec
        openai-harmony opentelemetry-api orjson partial-json-parser pybase64 pydantic pydantic_core python-multipart
        pyzmq referencing rpds-py setproctitle sniffio starlette typing-inspection typing_extensions uvicorn""",
    "0.5.4": "sglang transformers tokenizers huggingface_hub openai compressed-tensors",
    "1.0.1": "sglang transformers openai compressed-tensors apache-tvm-ffi blake3 gguf meteorjson",
}
_LEFT_OUT = "*/sglang/srt/*.so */sglang/multimodal_gen */sglang/test */configs/*.json *.md *.pyi sboms RECORD"
_PLATFORMS = ("2_34", "2_28", "2_27", "2_26", "2_24", "2_17")


def make(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for group, packages in _PACKAGES.items():
        if (folder / f"{group}.tar.xz").exists():
            continue
        versions = _VERSIONS / ("1.0.1.txt" if group == "common" else f"{group}.txt")
        with tempfile.TemporaryDirectory() as tree:
            pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--only-binary=:all:"]
            pip += ["--python-version=3.12", *(f"--platform=manylinux_{tag}_x86_64" for tag in _PLATFORMS)]
            subprocess.run([*pip, "-c", versions, "--target", f"{tree}/{group}", *packages.split()], check=True)
            tar = ["tar", "-C", tree, "-I", "xz -3", *(f"--exclude={pattern}" for pattern in _LEFT_OUT.split())]
            subprocess.run([*tar, "-cf", f"{tree}/archive", group], check=True)
            shutil.move(f"{tree}/archive", folder / f"{group}.tar.xz")


def unpack(folder: Path, work: Path, pool: Executor) -> None:
    commands = [
        ["tar", "-C", work, "-xf", folder / f"{name}.tar.xz"] for name in _PACKAGES if not (work / name).exists()
    ]
    list(pool.map(subprocess.check_call, commands))
