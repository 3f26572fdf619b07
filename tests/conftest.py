import os

# Test processes share the cores, where a thread that spins at a barrier holds up the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

# Triton reads this as kernels are defined, so it is set before anything imports them.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import gc
import importlib.util

import pytest

from . import interpreter

if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton") is not None:
    interpreter.patch_language_once_a_launch()
    interpreter.round_to_fp8_properly()
    interpreter.skip_unread_overflow_checks()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--fill-nan", action="store_true", help="fill new tensors with NaN, to show reads of them"
    )


def pytest_configure(config):
    if config.getoption("--fill-nan"):  # integers get their largest value
        torch.use_deterministic_algorithms(True, warn_only=True)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would go through all that the libraries hold


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("kernels"):
            if item.path.parent.name in ("engine", "hf", "models"):  # whole models, in the interpreter
                item.add_marker(pytest.mark.slow)
            # The interpreter computes masked-out lanes too, and numpy remarks on them.
            item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning"))
            if importlib.util.find_spec("triton") is None:
                item.add_marker(pytest.mark.skip(reason="needs Triton"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", pytest.param("triton", marks=pytest.mark.kernels)])
def backend(request):
    return request.param


@pytest.fixture
def device(request):
    """Where kernels run natively, or the CPU for the interpreter and for tests of the PyTorch path."""
    on_gpu = torch.cuda.is_available() and any(request.node.get_closest_marker(m) for m in ("kernels", "gpu"))
    return torch.device("cuda:0" if on_gpu else "cpu")


@pytest.fixture
def bfloat16(request, device, monkeypatch):
    """Kernels can compute in it, even in the interpreter."""
    if device.type == "cpu" and request.node.get_closest_marker("kernels"):
        interpreter.teach_bfloat16(monkeypatch)


@pytest.fixture(autouse=True)
def gpu_memory_given_back():
    """Test processes share one GPU, and none can free what another has cached."""
    yield
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
