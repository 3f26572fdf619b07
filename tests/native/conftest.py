import functools

import pytest
import torch

from poebridge_kernels.cpu import program

from . import builds

OTHERS = [
    pytest.param((name, each), marks=pytest.mark.builds, id=f"{name}-{each}")
    for name, build in builds.BUILDS.items()
    for each in build.instruction_sets
]


@pytest.fixture(autouse=True)
def two_threads():
    if not program.INSTRUCTION_SETS:
        pytest.skip("needs the native kernels")
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    return functools.cache(lambda name: builds.compiled(builds.BUILDS[name], tmp_path_factory.mktemp(name)))


@pytest.fixture(params=[*(pytest.param((None, each), id=each) for each in program.INSTRUCTION_SETS), *OTHERS])
def instruction_set(request, monkeypatch, compiled):
    """Each that this CPU has; and under `make test-builds`, each of the other builds'."""
    build, name = request.param
    if build is None:
        monkeypatch.setenv(program.FORCING_VARIABLE, name)
        yield name
    else:
        with builds.replaying([*compiled(build), name]):
            yield name
