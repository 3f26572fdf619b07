"""Models whose state cannot be cut, in a running batch: each sequence makes the same tokens alone."""

import pytest
import torch

from poebridge_fast.engine.prefixes import BLOCK, Saved, StateSnapshot
from poebridge_fast.engine.snapshots import most_snapshots
from poebridge_fast.models.decoder import native_target, target

from .. import drafters, factory
from .test_scheduler import Bench, no_gradients, run  # noqa: F401

FAMILIES = pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text"])


@pytest.fixture(autouse=True)
def soon_sliding(monkeypatch):
    monkeypatch.setattr(target, "PREFILL_TOKENS", 32)
    monkeypatch.setattr(native_target, "PREFILL_TOKENS", 32)


def tokens(count):
    return torch.randint(1, factory.FULL_VOCAB - 1, (count,)).tolist()


def reused(scheduler, sequence):
    """How much of its prompt it did not read, and its answer."""
    before, made = scheduler.engine.reused_tokens, run(scheduler, [sequence])
    return scheduler.engine.reused_tokens - before, made[sequence]


@FAMILIES
@pytest.mark.parametrize("method", ["causal", "block, torch"])
def test_sequences_join_and_leave(family, method):
    bench = Bench(method, factory.full_target(family))
    system = tokens(140)
    sequences = bench.mixture() + [bench.sequence(system + tokens(n), 5) for n in (30, 1, 90)]
    assert run(bench.scheduler(3), sequences) == {each: bench.alone(each) for each in sequences}


@FAMILIES
def test_chats_go_on_from_snapshots_of_which_few_are_kept(family):
    bench = Bench("plain", factory.full_target(family))
    scheduler, system = bench.scheduler(2, block=BLOCK), tokens(200)
    chats, counts = [system + tokens(150) for _ in range(2)], []
    for turn in range(4):
        for chat in chats:
            # As when a template drops thoughts: the next turn lacks the answer, and the tokens before it.
            count, made = reused(scheduler, sequence := bench.sequence([*chat, 1, 2, 3], 8))
            assert turn < 3 or made == bench.alone(sequence)
            counts.append(len(chat) - count)
            chat += tokens(100)
    assert max(counts[2:]) <= 100 + BLOCK + 16
    assert reused(scheduler, bench.sequence(system + tokens(20), 2))[0] == 192
    assert len(scheduler.engine._snapshots[0]._kept) == most_snapshots(2)


def test_snapshots_suit_a_drafter_that_rereads_a_token(monkeypatch):
    monkeypatch.setattr(drafters, "full", lambda _, target: drafters.tiny_assistant(target))
    bench = Bench("block, torch", factory.full_target("gemma4_text"), prompt_lookup_num_tokens=0)
    scheduler, system = bench.scheduler(2, block=BLOCK), tokens(200)
    counts = [reused(scheduler, bench.sequence(system + tokens(150), 2))[0] for _ in range(3)]
    assert counts == [0, 0, 191]


def test_a_snapshot_does_not_cross_salts():
    bench = Bench("plain", factory.full_target("qwen3_5_text"))
    scheduler, system = bench.scheduler(3, block=BLOCK), tokens(200)
    counts = [reused(scheduler, bench.sequence(system + tokens(150), 2, salt=x))[0] for x in "aaabbb"]
    assert counts == [0, 0, 192] * 2


def test_a_saved_text_falls_back_to_its_last_snapshot():
    saved = Saved("keys", 100, 90, "now", (StateSnapshot(64, "then", False), StateSnapshot(8, "first", True)))
    assert [(x.length, x.state) for x in map(saved.up_to, (120, 90, 89, 63, 7))] == [
        (100, "now"), (90, "now"), (64, "then"), (8, "first"), (0, ()),
    ]  # fmt: skip
    assert saved.up_to(89).up_to(63).state == "first"
