"""The slots and the context that a server takes, by its memory."""

from types import SimpleNamespace

import pytest
import torch

from poebridge_fast.cli.server import capacity
from poebridge_fast.config import Options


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
    pair = SimpleNamespace(model=SimpleNamespace(device=torch.device(device)))
    if wanted is None:
        with pytest.raises(ValueError, match="lower --batch-size"):
            capacity.choose(pair, Options(), 40_000, slots, context)
    else:
        assert capacity.choose(pair, Options(), 40_000, slots, context) == wanted
