"""The slots and the context that a server takes, by its memory."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from poebridge_fast import devices
from poebridge_fast.config import Options
from poebridge_fast.server import capacity


@pytest.mark.parametrize(
    ("device", "tokens", "slots", "context", "wanted"),
    [
        ("cpu", 10**6, None, None, (8, 40_000)),
        ("cpu", 50_000, None, None, (3, 16_666)),
        ("cpu", 5000, None, None, (1, 5000)),
        ("cpu", 5000, 4, None, (4, 1250)),
        ("cpu", 10_000, None, 2048, (4, 2048)),
        ("cuda", 10_000, None, 2048, (2, 2048)),
        ("cuda", 10_000, 4, None, (4, 2048 - 129)),
        ("cuda", 10_000, 4, 2048, None),
    ],
)
def test_all_slots_fit_when_full(monkeypatch, device, tokens, slots, context, wanted):
    monkeypatch.setattr(capacity, "cached_tokens", lambda _: tokens)
    pair = SimpleNamespace(model=SimpleNamespace(device=torch.device(device)), draft=None)
    if wanted is None:
        with pytest.raises(ValueError, match="lower --batch-size"):
            capacity.choose(pair, Options(), 40_000, slots, context)
    else:
        assert capacity.choose(pair, Options(), 40_000, slots, context) == wanted


@pytest.mark.parametrize(("slots", "wanted"), [(1, 5000), (2, 3333), (4, 2000), (8, 1000)])
def test_a_second_engine_fits_beside_the_first(monkeypatch, slots, wanted):
    monkeypatch.setattr(capacity, "cached_tokens", lambda _: 8000)  # of 10,000 that memory holds
    pair = SimpleNamespace(model=SimpleNamespace(device=torch.device("cpu")), draft=object())
    assert capacity.choose(pair, Options(), 40_000, slots, None) == (slots, wanted)


def test_a_containers_limit_bounds_the_memory(monkeypatch, tmp_path):
    (tmp_path / "none").write_text("max\n")
    (tmp_path / "limit").write_text("1000000\n")
    monkeypatch.setattr(devices, "_MEMORY_LIMITS", [tmp_path / "none", tmp_path / "missing"])
    assert devices.host_memory().total == psutil.virtual_memory().total
    monkeypatch.setattr(devices, "_MEMORY_LIMITS", [tmp_path / "limit"])
    total, available = devices.host_memory()
    assert available < total == 10**6
