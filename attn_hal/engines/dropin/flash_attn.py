"""FlashAttention 2's and 3's modules as aliases, and the metadata by which libraries look for them."""

import importlib.metadata
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attn_hal.adapters import packages
from attn_hal.engines.dropin import aliases
from attn_hal.engines.dropin.aliases import names_from

FA2_VERSION = "2.8.3"
_FA2 = names_from(
    "flash_attn_2", "flash_attn_func", "flash_attn_kvpacked_func", "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func", "flash_attn_varlen_kvpacked_func", "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
)  # fmt: skip
_FA2_OPS = names_from("dialects.flash_attn_2", "_wrapped_flash_attn_forward", "_wrapped_flash_attn_backward")
_FA3 = names_from(
    "flash_attn_3", "flash_attn_combine", "flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func",
    "flash_attn_with_kvcache", "get_scheduler_metadata",
)  # fmt: skip
# These run no attention, so a real build keeps its own.
_UNLESS_INSTALLED = {
    "flash_attn.bert_padding": names_from(
        "flash_attn_2", "index_first_axis", "index_first_axis_residual", "index_put_first_axis", "pad_input",
        "unpad_input", "unpad_input_for_concatenated_sequences",
    ),
    "flash_attn.layers": {},
    "flash_attn.layers.rotary": names_from(
        "flash_attn_2", "RotaryEmbedding", "apply_rotary", "apply_rotary_emb", "apply_rotary_emb_func",
        "apply_rotary_emb_kv_", "apply_rotary_emb_qkv_", "apply_rotary_emb_torch", "rotate_half",
    ),
    "flash_attn.ops": {},
    "flash_attn.ops.triton": {},
    "flash_attn.ops.triton.rotary": names_from("flash_attn_2", "apply_rotary"),
    "flash_attn_3": {},
}  # fmt: skip


class _Distribution(importlib.metadata.Distribution):
    __attn_hal_alias__ = True

    def __init__(self, name: str, version: str, *modules: str) -> None:
        header = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: attn-hal in the place of {name}\n"
        self._texts = {"METADATA": header, "top_level.txt": "\n".join(modules)}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _MetadataFinder:
    def __init__(self, distributions: list[_Distribution]) -> None:
        self._distributions = distributions

    def find_spec(self, *args: Any, **kwargs: Any) -> None:
        """It finds no modules."""

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = re.sub(r"[-_.]+", "-", getattr(context, "name", None) or "").lower()
        return (each for each in self._distributions if wanted in ("", each.name))


def _is_installed(module: str) -> bool:
    root, path = module.partition(".")[0], module.replace(".", "/")
    return bool(packages.files(root, path) or packages.files(root, f"{path}.py"))


def install() -> None:
    ours = (
        _Distribution("flash-attn", FA2_VERSION, "flash_attn"),
        _Distribution("flash-attn-3", "3.0.0", "flash_attn_3", "flash_attn_interface"),
    )
    missing = [each for each in ours if packages.distribution(each.name) is None]
    version = {"__version__": f"{__name__}:FA2_VERSION"} if ours[0] in missing else {}
    modules = {
        "flash_attn": _FA2 | version,
        "flash_attn.flash_attn_interface": _FA2 | _FA2_OPS,
        "flash_attn_interface": _FA3,
        "flash_attn_3.flash_attn_interface": _FA3,
    }
    aliases.install(modules | {name: table for name, table in _UNLESS_INSTALLED.items() if not _is_installed(name)})
    sys.meta_path.append(_MetadataFinder(missing))
