import pytest

import attn_hal

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def registered():
    """Strictly, so that no test of our kernels passes on SDPA."""
    attn_hal.transformers.register(strict=True)


@pytest.fixture
def logged(registered, caplog):
    """Allows the fallback, and gives a function for the lines that it has logged."""
    from attn_hal.engines.transformers import fallback

    attn_hal.transformers.register()
    fallback._log_once.cache_clear()
    return lambda: [each.getMessage() for each in caplog.records if each.module == "fallback"]


@pytest.fixture(scope="session")
def smollm():
    """The real model, in float32, and its tokenizer. The first use downloads 270 MB."""
    from examples.generate import MODEL

    attn_hal.transformers.register(strict=True)
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype="float32", attn_implementation="attn_hal"
        )
        return model, transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    except OSError as error:
        pytest.skip(f"{MODEL} can't be downloaded: {error}")
