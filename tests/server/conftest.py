import pytest


@pytest.fixture(scope="session")
def server():
    from .process import serving

    with serving("--batch-size", 4, "--max-queue", 12, "--served-model-name", "alias") as running:
        yield running


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    from .scripted import scripted_server

    with scripted_server(tmp_path_factory.mktemp("scripted")) as running:
        yield running
