"""`attn_hal.install()`, with and without packages of the vendors' names."""

import pkgutil

import pytest

import attn_hal
from tests.engines.processes import python, write_files

VENDORS = {
    "sgl_kernel/__init__.py": """
        import builtins
        builtins.sgl_kernel_imports = getattr(builtins, "sgl_kernel_imports", 0) + 1
        from sgl_kernel.attention import cutlass_mla_decode, merge_state_v2
        from sgl_kernel import flash_attn
        __version__ = "0.3.21"
    """,
    "sgl_kernel/attention.py": "cutlass_mla_decode = lambda: 'real'\nmerge_state_v2 = lambda: 'real'",
    "sgl_kernel/gemm.py": "scaled_mm = lambda: 'real'",
    "sgl_kernel/flash_attn.py": "flash_attn_with_kvcache = lambda **_: 'real'\nmaybe_contiguous = lambda: 'real'",
    "flash_mla/__init__.py": "from flash_mla.flash_mla_interface import flash_mla_with_kvcache, dense_prefill",
    "flash_mla/flash_mla_interface.py": "flash_mla_with_kvcache = dense_prefill = lambda *_, **__: 'real'",
}
ALIASES_AND_REAL_NAMES = """
import builtins
import flash_mla, sgl_kernel
from flash_mla.flash_mla_interface import flash_mla_with_kvcache
from sgl_kernel.flash_attn import flash_attn_with_kvcache, maybe_contiguous
from sgl_kernel.gemm import scaled_mm
assert flash_attn_with_kvcache is sgl_kernel.flash_attn.flash_attn_with_kvcache
assert flash_attn_with_kvcache.__wrapped__ is attn_hal.flash_attn.flash_attn_with_kvcache
for alias in (flash_mla_with_kvcache, flash_mla.flash_mla_with_kvcache):
    assert alias.__wrapped__ is attn_hal.flash_mla.flash_mla_with_kvcache
assert sgl_kernel.merge_state_v2.__wrapped__ is attn_hal.merge_state_v2
assert flash_attn_with_kvcache(new=1) == flash_mla_with_kvcache(*[None] * 6, new=1) == "real"
assert maybe_contiguous() == scaled_mm() == sgl_kernel.cutlass_mla_decode() == flash_mla.dense_prefill() == "real"
assert sgl_kernel.__version__ == "0.3.21" and not hasattr(sgl_kernel, "no_such_kernel")

from attn_hal.adapters.packages import import_real
assert import_real("sgl_kernel.flash_attn").flash_attn_with_kvcache() == "real"
assert import_real("sgl_kernel").merge_state_v2() == import_real("flash_mla").flash_mla_with_kvcache() == "real"
assert __import__("flash_mla") is flash_mla and builtins.sgl_kernel_imports == 1
"""


def test_every_export_loads_and_no_submodule_can_shadow_one():
    submodules = {module.name for module in pkgutil.iter_modules(attn_hal.__path__)}
    assert submodules & set(attn_hal.__all__) == {"flash_attn", "flash_mla", "indexer"}
    assert all(getattr(attn_hal, name).__name__.endswith(name) for name in attn_hal.__all__)


def test_importing_changes_nothing_and_installing_loads_no_torch(tmp_path):
    code = """
        import os, sys
        before = list(sys.meta_path), dict(os.environ)
        import attn_hal, attn_hal.dropin
        attn_hal.dropin.sglang_plugin()
        assert (sys.meta_path, os.environ) == before
        attn_hal.install()
        after = list(sys.meta_path), dict(os.environ)
        attn_hal.install()
        assert (sys.meta_path, os.environ) == after != before and "torch" not in sys.modules
    """
    python(tmp_path, code)


def test_the_plugin_installs_when_sglang_is_told_to_load_it(tmp_path):
    code = "import attn_hal.dropin; attn_hal.dropin.sglang_plugin(); import sgl_fa3; print(sgl_fa3.__doc__)"
    assert "attn_hal in the place of sgl_fa3" in python(tmp_path, code, SGLANG_PLUGINS="other, attn_hal").stdout


def test_names_resolve_to_us_without_any_vendor_package(tmp_path):
    write_files(tmp_path, {"sglang/srt/layers/attention/flashattention_interface.py": "import flash_attn_2_hip"})
    code = """
        import math, pytest, torch, attn_hal
        from inspect import unwrap
        attn_hal.install()
        import flash_mla, sgl_fa3, sgl_kernel.flash_attn, sgl_kernel.flash_mla
        from sglang.srt.layers.attention import flashattention_interface
        from flash_mla.flash_mla_interface import FlashMLASchedMeta
        from sgl_kernel import merge_state, merge_state_v2

        assert (unwrap(merge_state), unwrap(merge_state_v2)) == (attn_hal.merge_state, attn_hal.merge_state_v2)
        for alias in (sgl_fa3, sgl_kernel.flash_attn, flashattention_interface):
            for name in attn_hal.flash_attn.__all__:
                assert unwrap(getattr(alias, name)) is getattr(attn_hal.flash_attn, name)
        assert flash_mla.flash_mla_with_kvcache is sgl_kernel.flash_mla.flash_mla_with_kvcache
        assert isinstance(flash_mla.get_mla_metadata()[0], FlashMLASchedMeta)
        lengths = torch.ones(3, dtype=torch.int32)
        assert flash_mla.get_mla_decoding_metadata(lengths, 16, 1, None, False, None, use_legacy=True)[1].shape == (4,)

        # Four equal scores of 0: the LSE is log 4, in base 2 only under sgl-kernel's name.
        call = torch.zeros(1, 2, 576), torch.ones(4, 1, 576), torch.arange(4, dtype=torch.int32).view(1, 1, 4), 1.0
        assert sgl_kernel.flash_mla.flash_mla_sparse_fwd(*call)[2][0, 0] == pytest.approx(2)
        assert flash_mla.flash_mla_sparse_fwd(*call)[2][0, 0] == pytest.approx(math.log(4))

        from flash_mla import fused_norm_rope_attn_rope_cast
        from sgl_kernel import rmsnorm
        from sgl_kernel.kvcacheio import transfer_kv_direct
        for missing in (fused_norm_rope_attn_rope_cast, rmsnorm, transfer_kv_direct):
            with pytest.raises(NotImplementedError, match=f"{missing.__name__} is not part of attn_hal"):
                missing()
        assert not hasattr(flash_mla, "sparse_decode_num_sm_parts")
        for provider in ("sgl_kernel", "flash_mla"):
            with attn_hal.use(provider), pytest.raises(attn_hal.UnsupportedError):
                flash_mla.flash_mla_sparse_fwd(*call)
    """
    python(tmp_path, code)


@pytest.mark.parametrize("first", ["", "import flash_mla, sgl_kernel"], ids=["imported later", "imported before"])
def test_real_packages_keep_their_other_names_and_stay_reachable(tmp_path, first):
    write_files(tmp_path, VENDORS)
    python(tmp_path, f"import attn_hal\n{first}\nattn_hal.install()" + ALIASES_AND_REAL_NAMES)


def test_a_provider_that_imports_the_real_package_first_leaves_the_alias_in_force(tmp_path):
    write_files(tmp_path, VENDORS)
    start = "import attn_hal\nattn_hal.install()\nfrom attn_hal.adapters.packages import import_real\n"
    python(tmp_path, start + "import_real('flash_mla'), import_real('sgl_kernel')" + ALIASES_AND_REAL_NAMES)


def test_names_that_sglang_copied_before_are_replaced(tmp_path):
    backend = "from sgl_kernel import merge_state_v2\nfrom sgl_kernel.flash_attn import flash_attn_with_kvcache as call"
    write_files(tmp_path, VENDORS | {"sglang/backend.py": backend})
    code = """
        import attn_hal
        from sglang import backend
        attn_hal.install()
        assert backend.call.__wrapped__ is attn_hal.flash_attn.flash_attn_with_kvcache
        assert backend.merge_state_v2.__wrapped__ is attn_hal.merge_state_v2
    """
    python(tmp_path, code)


def test_a_broken_real_package_is_reported_and_attention_still_works(tmp_path):
    write_files(tmp_path, {"sgl_kernel/__init__.py": "raise ImportError('undefined symbol: _ZN3c10')"})
    code = """
        import attn_hal, pytest
        attn_hal.install()
        from sgl_kernel import merge_state, rmsnorm
        assert merge_state.__wrapped__ is attn_hal.merge_state
        with pytest.raises(NotImplementedError, match="undefined symbol"):
            rmsnorm()
    """
    assert "sgl_kernel failed to import (ImportError: undefined symbol" in python(tmp_path, code).stderr


@pytest.mark.parametrize("children", [True, False])
def test_spawned_processes_follow_unless_told_not_to(tmp_path, children):
    code = f"""
        import importlib.util, multiprocessing
        def has_alias():
            return importlib.util.find_spec("sgl_fa3") is not None
        if __name__ == "__main__":
            import attn_hal
            attn_hal.install(children={children})
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(has_alias))
    """
    assert python(tmp_path, code).stdout.split() == [str(children)]


def test_a_release_that_moved_what_we_patch_is_named(tmp_path):
    files = {
        "sglang/__init__.py": "__version__ = '7.7'",
        "sglang/srt/layers/attention/attention_registry.py": "ATTENTION_BACKENDS = {}",
        "sglang/srt/speculative/draft_utils.py": "class DraftBackendFactory: pass",
    }
    write_files(tmp_path, files)
    code = """
        import attn_hal, pytest
        attn_hal.install()
        import sglang.srt.speculative.draft_utils
        from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
        assert set(ATTENTION_BACKENDS) == {"fa3", "attn_hal_mla", "dcu_mla", "hcu_mla"}
        with pytest.raises(attn_hal.UnsupportedError, match="cannot hook SGLang 7.7"):
            ATTENTION_BACKENDS["attn_hal_mla"](None)
    """
    warnings = python(tmp_path, code).stderr
    assert "cannot hook SGLang 7.7: ATTENTION_BACKEND_CHOICES is not in sglang.srt.arg_groups.choices or" in warnings
    assert "draft_utils.DraftBackendFactory has changed" in warnings
    assert "attention_registry" not in warnings


def test_a_hook_finds_its_name_in_whichever_module_has_it(tmp_path):
    files = {
        "sglang/__init__.py": "",
        "sglang/jit_kernel/flash_attention_v3.py": "def _is_fa3_supported(): return False",
        "sglang/srt/server_args.py": "DRAFT_ATTENTION_BACKEND_CHOICES = ['fa3']",
        "sglang/srt/arg_groups/choices.py": "DETERMINISTIC_ATTENTION_BACKEND_CHOICES = ['fa3']",
    }
    write_files(tmp_path, files)
    code = """
        import attn_hal
        attn_hal.install()
        from sglang.jit_kernel.flash_attention_v3 import _is_fa3_supported
        from sglang.srt.arg_groups.choices import DETERMINISTIC_ATTENTION_BACKEND_CHOICES as deterministic
        from sglang.srt.server_args import DRAFT_ATTENTION_BACKEND_CHOICES as drafts
        assert _is_fa3_supported() and deterministic == drafts == ["fa3", "attn_hal_mla", "dcu_mla", "hcu_mla"]
    """
    assert "_is_fa3_supported" not in python(tmp_path, code).stderr


def test_hygons_port_keeps_the_cache_layout_that_reaches_us(tmp_path):
    files = {
        "sglang/__init__.py": "",
        "sglang/srt/utils/common.py": "def is_hcu(): return True",
        "sglang/srt/pool.py": "import os, sglang.srt.utils.common; own = os.getenv('SGLANG_KV_LAYOUT_HCU_FA', 'true')",
    }
    write_files(tmp_path, files)
    code = "import attn_hal; attn_hal.install(); from sglang.srt.pool import own; print(own)"
    assert python(tmp_path, code).stdout.split() == ["false"]


@pytest.mark.parametrize("vendor", ["musa", "sail"])
def test_another_vendors_backend_is_left_alone(tmp_path, vendor):
    files = {
        "sglang/srt/layers/attention/attention_registry.py": f"_is_{vendor} = True\nATTENTION_BACKENDS = dict(fa3=str)",
        "sglang/srt/hardware_backend/sail/attention/flash_mla.py": "import flash_mla as _flashmla",
        "flash_mla.py": "FlashMLASchedMeta = 'real'",
    }
    write_files(tmp_path, files)
    code = """
        import attn_hal
        attn_hal.install()
        from sglang.srt.hardware_backend.sail.attention import flash_mla
        from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
        assert ATTENTION_BACKENDS["fa3"](7) == "7"
        assert flash_mla.FlashMLASchedMeta == flash_mla._flashmla.FlashMLASchedMeta == "real"
    """
    python(tmp_path, code)


def test_the_former_module_names_still_import():
    from attn_hal import dropin, sglang, transformers

    assert dropin.install is attn_hal.install and callable(dropin.sglang_plugin) and callable(transformers.register)
    assert {"hooks", "mla_backend"} <= {module.name for module in pkgutil.iter_modules(sglang.__path__)}
