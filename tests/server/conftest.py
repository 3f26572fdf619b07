import pytest


@pytest.fixture(scope="session")
def server():
    from .process import serving

    with serving("--batch-size", 4, "--max-queue", 12, "--served-model-name", "alias") as running:
        yield running
