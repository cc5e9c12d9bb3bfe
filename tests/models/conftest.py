import pytest

import attn_hal

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="session", autouse=True)
def registered():
    attn_hal.transformers.register()


@pytest.fixture(scope="session")
def smollm():
    """The real model, in float32, and its tokenizer. The first use downloads 270 MB."""
    from examples.generate import MODEL

    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype="float32", attn_implementation="attn_hal"
        )
        return model, transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    except OSError as error:
        pytest.skip(f"{MODEL} can't be downloaded: {error}")
