"""Slots that share their caches' memory, and which texts the scheduler keeps."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from poebridge_fast.engine.pool import Pool
from poebridge_fast.engine.prefixes import BLOCK
from poebridge_fast.models.decoder import stores

from .. import drafters, factory
from .test_scheduler import METHODS, Bench, no_gradients, queueing, reused, run  # noqa: F401
from .test_snapshots import soon_sliding, tokens  # noqa: F401


@pytest.mark.parametrize("piece", [1, 3, 99])
def test_runs_never_overlap_and_keep_their_contents(piece):
    rng, pool, memory = np.random.default_rng(0), Pool(5, 60), np.full(60, -1)
    starts, texts, moves = np.zeros(5, int), [[] for _ in range(5)], 0
    for step in range(400):
        slot = rng.integers(5)
        size = int(rng.integers(pool.sizes[slot] + pool.unused + 1))
        if (arrangement := pool.resize(slot, size)) is not None:
            for source, destination in arrangement.moves(starts, piece):
                memory[destination], moves = memory[source].copy(), moves + 1
            starts = arrangement.starts
        kept = len(texts[slot][:size])
        texts[slot] = (texts[slot] + [100 * step + i for i in range(size)])[:size]
        memory[starts[slot] + kept : starts[slot] + size] = texts[slot][kept:]
        assert [
            memory[start : start + len(x)].tolist() for start, x in zip(starts, texts, strict=True)
        ] == texts
    assert moves > 100


def crowded(bench, pool):
    """Each text fits the pool alone, but the long ones do not together. They share prefixes."""
    system = tokens(pool // 3)
    long = [bench.sequence(system + tokens(n), 6, 0.7, seed=n) for n in (pool // 2, 3, pool // 4)]
    short = bench.mixture()
    return [short[0], long[1], *short[1:3], long[0], *short[3:], long[2]]


def assert_equal_alone(monkeypatch, bench, pool=120):
    monkeypatch.setattr(stores, "MOVED_BYTES", 5000)
    moved, rearrange = [], stores.Runs.rearrange

    def watched(runs, arrangement, held):
        moved.append((arrangement.kept * (arrangement.starts + runs._margins != runs.starts)).sum())
        rearrange(runs, arrangement, held)

    monkeypatch.setattr(stores.Runs, "rearrange", watched)
    sequences, scheduler = crowded(bench, pool), bench.scheduler(3, pool=pool)
    assert run(scheduler, sequences) == {each: bench.alone(each) for each in sequences}
    assert sum(moved) > 0


@pytest.mark.parametrize("method", [x for x in METHODS if "eagle" not in x])
def test_a_sequence_in_a_pool_equals_itself_alone(monkeypatch, queueing, method):  # noqa: F811
    assert_equal_alone(monkeypatch, Bench(method))


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("family", "drafter"),
    [
        ("qwen2", lambda target: drafters.tiny_conditioned("eagle3", target)),
        ("qwen2", lambda target: drafters.tiny_conditioned("dflash2", target)),
        ("qwen3_5_text", drafters.tiny_mtp),
        ("gemma4_text", drafters.tiny_assistant),
    ],
    ids=["eagle3", "dflash2", "mtp", "assistant"],
)
def test_so_it_does_with_other_drafters_and_families(monkeypatch, family, drafter, backend):
    """On the bridge, the drafter's cache has a say in every token."""
    monkeypatch.setattr(drafters, "full", lambda _, target: drafter(target))
    bench = Bench("causal, bridge", factory.full_target(family), backend=backend, prompt_lookup_num_tokens=0)
    assert_equal_alone(monkeypatch, bench)


def test_so_it_does_on_a_models_own_forward():
    bench = Bench("causal", factory.tiny_target(factory.FULL_VOCAB, "gpt2", num_hidden_layers=2))
    sequences = crowded(bench, 60)
    assert run(bench.scheduler(3, pool=60), sequences) == {each: bench.alone(each) for each in sequences}


@pytest.mark.slow
@pytest.mark.kernels
def test_the_kernels_follow_a_pool(device):
    bench = Bench("block, torch", factory.full_target(device=device, layers=1), backend="triton", tree_size=4)
    first = [bench.sequence(n, 5) for n in (2, 3)]
    sequences = [*first, bench.sequence([*first[1].prompt, *tokens(14)], 3)]
    scheduler = bench.scheduler(2, pool=30)
    found = run(scheduler, [replace(first[0], max_new_tokens=1), *sequences[1:], sequences[0]])
    bench.options = replace(bench.options, backend="torch")
    assert [found[each] for each in sequences] == [bench.alone(each) for each in sequences]


def test_a_nan_in_a_pool_spoils_no_neighbour(queueing):  # noqa: F811
    bench, poison = Bench("block, torch"), factory.FULL_VOCAB - 1
    sound = [bench.sequence(n, 20, stop_ids=(poison,)) for n in (4, 9, 2)]
    bench.target.model.embed_tokens.weight[poison] = torch.nan
    failed, *others = run(bench.scheduler(2, pool=70), [bench.sequence([poison] * 30), *sound]).values()
    assert "hold NaN" in failed and others == [bench.alone(each) for each in sound]


def test_the_pool_is_the_size_of_the_caches_whatever_the_slots():
    def positions(slots):
        cache = Bench("plain").scheduler(slots, pool=500).engine.method.scorer.model.decoder.cache
        return cache.whole[0].entries[0, 0, :, :, 0, 0].numel()

    assert 500 < positions(1) < positions(8) < 520


class Talk:
    """A chat whose every turn adds its answer and some new tokens."""

    def __init__(self, bench, scheduler, length, salt=""):
        self.bench, self.scheduler, self.text, self.salt = bench, scheduler, tokens(length), salt

    def turn(self, opening=()):
        """How many of the old tokens it had to read again. The next turn lacks the answer's `opening`."""
        old, self.text = len(self.text), self.text + tokens(10)
        boundaries = (len(self.text),) if opening else ()
        sequence = self.bench.sequence([*self.text, *opening], 3, salt=self.salt, boundaries=boundaries)
        (made,), (spared,) = reused(self.scheduler, [sequence])
        self.text += made
        return old - spared


@pytest.mark.parametrize("pool", [None, 1500])
@pytest.mark.parametrize("slots", [2, 4])
def test_no_number_of_side_requests_evicts_a_long_conversation(slots, pool):
    bench = Bench("plain")
    scheduler = bench.scheduler(slots, block=BLOCK, pool=pool)
    talk, same = Talk(bench, scheduler, 700), tokens(200)
    talk.turn()
    for _ in range(3):
        for side in (*(tokens(n) for n in (9, 300, 40, 150) * 3), same, tokens(5), same):
            reused(scheduler, [bench.sequence(side, 2)])
        assert talk.turn() == 1


def test_a_turn_that_spells_its_last_opening_otherwise_keeps_its_slot():
    bench = Bench("plain")
    scheduler = bench.scheduler(3, block=BLOCK)
    talk = Talk(bench, scheduler, 300)
    assert max([talk.turn(opening=[1, 2, 3]) for _ in range(5)][1:]) < BLOCK + 3
    assert len(scheduler.engine.cached) == 1


def test_conversations_that_were_left_give_way_to_those_that_go_on():
    bench = Bench("plain")
    scheduler = bench.scheduler(3, block=BLOCK)
    for _ in range(3):
        Talk(bench, scheduler, 600).turn()
    talks = [Talk(bench, scheduler, 150) for _ in range(2)]
    misses = [[each.turn() > 1 for each in talks] for _ in range(8)]
    assert misses[-4:] == [[False, False]] * 4


@pytest.mark.parametrize("pool", [None, 700])
@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(("qwen2", each) for each in METHODS if "eagle" not in each),
        ("qwen3_5_text", "causal"),
        ("gemma4_text", "block, torch"),
    ],
)
def test_a_client_that_leaves_while_its_turn_is_read_loses_none_of_the_text(
    monkeypatch, family, method, pool
):
    monkeypatch.setattr("poebridge_fast.engine.engine.PREFILL_CHUNK", 50)
    bench, old = Bench(method, factory.full_target(family)), tokens(130)
    scheduler, turn = bench.scheduler(2, block=BLOCK, pool=pool), bench.sequence(old + tokens(200), 6, 0.7)
    reused(scheduler, [bench.sequence(old, 1)])
    for _ in range(2):
        scheduler.submit(dropped := replace(turn))
        assert not scheduler.step().deltas()
        scheduler.abort(dropped)
    side = bench.sequence(20, 5)
    assert run(scheduler, [side])[side] == bench.alone(side)
    assert reused(scheduler, [turn]) == ([bench.alone(turn)], [230])


def test_a_full_pool_drops_the_cheapest_texts_and_takes_a_prefix_over_in_place():
    bench = Bench("plain")
    scheduler = bench.scheduler(4, block=BLOCK, pool=1000)
    long, short = (Talk(bench, scheduler, n) for n in (600, 200))
    long.turn(), short.turn()
    reused(scheduler, [bench.sequence(300, 2)])
    assert long.turn() == 1
    branch = bench.sequence(long.text[:590] + tokens(200), 4)
    assert reused(scheduler, [branch]) == ([bench.alone(branch)], [576])


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_snapshots_outlast_a_tool_loop_side_requests_and_dropped_thoughts(family):
    bench = Bench("plain", factory.full_target(family))
    scheduler, system = bench.scheduler(2, block=BLOCK), tokens(200)

    def unread(text, *boundaries):
        sequence = bench.sequence([*text, 1, 2], 2, boundaries=(len(system), *boundaries, len(text)))
        (made,), (spared,) = reused(scheduler, [sequence])
        assert made == bench.alone(sequence)
        return spared

    text = asked = system + tokens(150)
    unread(text, len(asked))
    for _ in range(6):
        old, text = len(text), text + tokens(70)
        for _ in range(3):
            reused(scheduler, [bench.sequence(100, 1, boundaries=(70, 90, 90))])
        assert unread(text, len(asked)) > old - BLOCK
    without_thoughts = asked + tokens(200)
    assert unread(without_thoughts, len(without_thoughts)) == 320
    assert unread(system + tokens(30), 230) == 192


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text", "gemma4_text", "gpt2"])
@pytest.mark.parametrize("method", ["causal", "block, torch"])
def test_a_prompts_logprobs_are_the_targets(monkeypatch, family, method):
    monkeypatch.setattr("poebridge_fast.engine.engine.SCORED_ROWS", 32)
    target = (
        factory.tiny_target(factory.FULL_VOCAB, family) if family == "gpt2" else factory.full_target(family)
    )
    bench, text = Bench(method, target), tokens(60 if family == "gpt2" else 300)
    scheduler, scored = (
        bench.scheduler(3),
        [bench.sequence(x, 2, top_logprobs=2, scores_prompt=True) for x in (text, text[:1])],
    )
    plain, found = bench.sequence(text[:50]), {}
    run(scheduler, [replace(plain)])  # whose prefix must not be shared
    for each in (scored[0], plain, scored[1]):
        scheduler.submit(each)
    while scheduler.busy:
        for delta in scheduler.step().deltas():
            made, logprobs = found.get(delta.sequence, ([], ()))
            found[delta.sequence] = made + delta.tokens, logprobs + delta.prompt_logprobs
    assert [found[each][0] for each in (*scored, plain)] == [bench.alone(each) for each in (*scored, plain)]
    assert found[scored[1]][1] == found[plain][1] == ()
    rows, logprobs = target(torch.tensor([text])).logits[0, :-1].log_softmax(-1), found[scored[0]][1]
    assert [x.chosen for x in logprobs] == pytest.approx(rows[range(len(rows)), text[1:]].tolist(), abs=2e-3)
    assert [x.top[0][0] for x in logprobs] == rows.argmax(-1).tolist()
