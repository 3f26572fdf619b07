import pytest
from transformers.integrations.gguf import gguf_tokenizer_mapping


@pytest.fixture(autouse=True)
def readable():
    pytest.importorskip("gguf")
    if not hasattr(gguf_tokenizer_mapping, "GGUF_PRE_TOKENIZER_SPLITS"):
        pytest.skip("this transformers is refused a GGUF's tokenizer")
