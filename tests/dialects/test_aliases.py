"""Programs that import `flash_attn`, under `install(flash_attn=True)` and `attn-hal run --flash-attn`."""

from tests.engines.processes import RUN, python, write_files

REAL = {
    "flash_attn/__init__.py": "from flash_attn.flash_attn_interface import flash_attn_func\n__version__ = '2.7.4'",
    "flash_attn/flash_attn_interface.py": "flash_attn_func = maybe_contiguous = lambda *_, **__: 'real'",
    "flash_attn/bert_padding.py": "pad_input = 'real'",
    "flash_attn-2.7.4.dist-info/METADATA": "Metadata-Version: 2.1\nName: flash_attn\nVersion: 2.7.4",
    "flash_attn_interface.py": "flash_attn_func = lambda *_, **__: 'real'",
    "flash_attn_3/__init__.py": "",
    "flash_attn_3/flash_attn_interface.py": "from flash_attn_interface import *",
}


def test_the_packages_and_their_metadata_appear_only_when_asked_for(tmp_path):
    code = """
        import importlib.metadata as metadata, importlib.util, subprocess, sys
        import attn_hal
        attn_hal.install()
        assert importlib.util.find_spec("flash_attn") is None and "flash_attn" not in metadata.packages_distributions()
        attn_hal.install(flash_attn=True)
        import flash_attn, flash_attn_3, flash_attn_interface
        assert metadata.version("flash_attn") == flash_attn.__version__ and metadata.version("flash_attn_3")
        assert metadata.packages_distributions()["flash_attn_interface"] == ["flash-attn-3"]
        subprocess.run([sys.executable, "-c", "import flash_attn.layers.rotary"], check=True)
        assert "torch" not in sys.modules

        from attn_hal.adapters import packages
        from attn_hal.engines.dropin.aliases import ALIASES
        assert packages.distribution("flash-attn") is None and not packages.is_installed("flash_attn")
        for module in filter(lambda name: name.startswith("flash_attn"), ALIASES):
            exec(f"from {module} import *")
    """
    python(tmp_path, code)


def test_a_real_build_keeps_its_other_names(tmp_path):
    write_files(tmp_path, REAL)
    code = """
        import importlib.metadata as metadata
        import attn_hal
        attn_hal.install(flash_attn=True)
        import flash_attn, flash_attn_interface
        from flash_attn.bert_padding import pad_input
        from flash_attn.flash_attn_interface import maybe_contiguous
        from flash_attn.layers.rotary import rotate_half
        from attn_hal.adapters.packages import import_real
        assert flash_attn.flash_attn_func.__wrapped__ is attn_hal.flash_attn_2.flash_attn_func
        assert flash_attn_interface.flash_attn_func.__wrapped__ is attn_hal.flash_attn_3.flash_attn_func
        assert pad_input == maybe_contiguous() == "real" and rotate_half is attn_hal.flash_attn_2.rotate_half
        assert flash_attn.__version__ == metadata.version("flash-attn") == "2.7.4"
        for name in ("flash_attn", "flash_attn_3.flash_attn_interface"):
            assert import_real(name).flash_attn_func() == "real"
    """
    python(tmp_path, code)


def test_programs_written_for_the_package(tmp_path):
    python(tmp_path, "import tests.dialects.programs", prefix=[*RUN[:-1], "--flash-attn", "--"])
