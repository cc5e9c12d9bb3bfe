import importlib.util

import pytest
import torch

import attn_hal

HAS_SGLANG = importlib.util.find_spec("sglang") is not None


@pytest.fixture(scope="session", autouse=True)
def release():
    if not HAS_SGLANG:
        pytest.skip("needs SGLang: run python ci/sglang_engines.py")
    from importlib.metadata import version

    return version("sglang")


@pytest.fixture(scope="session")
def smollm2():
    from tests.engines.with_sglang import models

    return models.smollm2()


@pytest.fixture(scope="session")
def deepseek(tmp_path_factory):
    from tests.engines.with_sglang import models

    return models.deepseek(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture(scope="session")
def gemma2(tmp_path_factory):
    from tests.engines.with_sglang import models

    return models.gemma2(tmp_path_factory.mktemp("gemma2"))


@pytest.fixture(scope="session")
def on_0_5(release):
    if not release.startswith("0.5."):
        pytest.skip("checked on SGLang 0.5 only")


@pytest.fixture(scope="session")
def sglang_0_5(on_0_5):
    """SGLang 0.5, imported into this process with attn_hal installed."""
    from tests.engines.with_sglang import absent_packages, launch

    with pytest.MonkeyPatch.context() as patch:
        for name, value in launch.ENVIRONMENT.items():
            if name != "SGLANG_USE_CPU_ENGINE" or not torch.cuda.is_available():
                patch.setenv(name, value)
        absent_packages.stand_in()
        attn_hal.install(children=False)
        yield
