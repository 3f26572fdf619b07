"""Real models for the tests that are marked `download`."""

import functools

import pytest
from huggingface_hub import hf_hub_download


@functools.cache
def _obstacle(name):
    try:
        for file in ("config.json", "model.safetensors"):
            hf_hub_download(name, file)
    except Exception as error:  # each HTTP client has errors of its own
        return type(error).__name__
    return None


def require(name):
    """Return `name`; skip the test if that model is neither cached nor downloadable."""
    if obstacle := _obstacle(name):
        pytest.skip(f"{name} is not cached, and does not download ({obstacle})")
    return name
