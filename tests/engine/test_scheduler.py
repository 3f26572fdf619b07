"""Sequences join and leave an engine, and each makes the tokens that it would make alone."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from poebridge_fast import backends
from poebridge_fast.backends import pytorch
from poebridge_fast.backends.params import Sampling
from poebridge_fast.engine import engine as engine_module
from poebridge_fast.engine import method as method_module
from poebridge_fast.engine.engine import Engine
from poebridge_fast.engine.prefixes import BLOCK, PrefixIndex, Text
from poebridge_fast.engine.scheduler import Scheduler
from poebridge_fast.engine.sequence import Penalties, Sequence, Workload
from poebridge_fast.host.planning import plan
from poebridge_fast.models.pair import Pair
from poebridge_fast.models.vocabulary import Vocabulary

from .. import drafters, factory

METHODS = {
    "causal": ("causal", {}),
    "causal, torch": ("causal", {"backend": "torch", "tree_size": 7}),
    "causal, bridge": ("causal", {"mixture_weight": 0.6, "tree_size": 7}),
    "block": ("block", {}),
    "block, torch": ("block", {"backend": "torch", "tree_size": 7}),
    "eagle3, bridge": ("eagle3", {"mixture_weight": 0.6, "tree_size": 7}),
    "masked, tree": ("masked", {"mixture_weight": 0, "tree_size": 7, "max_lookahead": 6, "kv_window": 2}),
    "masked, windows": ("masked", {"verify_window_size": 3, "max_lookahead": 6}),
    "plain": ("causal", {"tree_size": 1}),
}
EVERY_METHOD = pytest.mark.parametrize(
    "method", [pytest.param(name, marks=pytest.mark.slow if "eagle" in name else ()) for name in METHODS]
)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


class Bench:
    def __init__(self, method, target=None, **more):
        kind, options = METHODS[method]
        self.target = target or factory.full_target()
        self.draft = drafters.full(kind, self.target)
        self.options = self.draft.options(**options | more)
        self.pair = Pair(self.target, self.draft, Vocabulary.of(self.target, None), frozenset())

    def sequence(self, prompt, budget=9, temperature=0.0, truncation=(0, 1, 0), **more):
        if isinstance(prompt, int):
            prompt = torch.randint(1, factory.FULL_VOCAB - 1, (prompt,)).tolist()
        ladder, weight = self.options.temperatures(temperature), self.options.mixture_weight
        return Sequence(prompt, budget, Sampling(ladder, weight, temperature, *truncation), **more)

    def mixture(self):
        return [
            self.sequence(5, 14),
            self.sequence(1, 3, 0.8, seed=1),
            self.sequence(40, 9, 1.5, (5, 1, 0), seed=1, stream=7, stop_ids=tuple(range(9))),
            self.sequence(3, 1),
            self.sequence(9, 12, 0.3, (0, 0.8, 0.05), seed=2**64 - 1, penalties=Penalties(1.7)),
            self.sequence(17, 10, penalties=Penalties(1, tuple(range(30)), 4, (31, 32)), stop_ids=(31, 32)),
        ]

    def scheduler(self, slots, candidates=None, block=1, pool=None):
        candidates = candidates or len(self.options.temperatures(1))
        workload = Workload(self.options, slots, candidates, 1, 20, pool=pool)
        method, _, workload, _ = plan(self.pair, self.draft, workload)
        return Scheduler(Engine(method(self.pair, workload)), block)

    def alone(self, sequence):
        return run(self.scheduler(1, len(sequence.sampling.temperatures)), [sequence])[sequence]


def run(scheduler, sequences, between=lambda made: None):
    """Each one's tokens, or its error."""
    made = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        scheduler.submit(sequence)
    while scheduler.busy:
        for sequence, tokens, _, error, *_ in scheduler.step(run_ahead=True).deltas():
            made[sequence] = error or made[sequence] + tokens
        between(made)
    return made


@pytest.fixture(params=[False, True], ids=["", "queued early"])
def queueing(request, monkeypatch):
    """As on a GPU, where the next round is under way when a sequence leaves or joins."""
    if request.param:
        monkeypatch.setattr(pytorch, "capturable", True)
        monkeypatch.setattr(backends, "has_native", lambda: False)


@EVERY_METHOD
def test_a_sequence_among_others_equals_itself_alone(monkeypatch, queueing, method):
    monkeypatch.setattr(engine_module, "PREFILL_CHUNK", 7)
    monkeypatch.setattr(method_module, "HEADROOM", 1)
    bench = Bench(method)
    sequences = bench.mixture()
    wanted = {sequence: bench.alone(sequence) for sequence in sequences}
    assert run(bench.scheduler(3), sequences) == wanted
    assert run(bench.scheduler(2), sequences[::-1]) == wanted


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("method", ["block, torch", "masked, windows"])
def test_the_kernels_give_each_slot_its_own_settings(device, method):
    target, small = (
        factory.full_target(device=device, layers=1),
        {"n_parallel_samples": 2, "max_lookahead": 2},
    )
    bench = Bench(method, target, backend="triton", **small)
    sequences = [replace(each, max_new_tokens=2, prompt=each.prompt[:4]) for each in bench.mixture()]
    sequences = [sequences[i] for i in (3, 2, 4, 5)]
    sequences[0] = replace(sequences[0], max_new_tokens=1)
    found = run(bench.scheduler(3), sequences)
    bench.options = replace(bench.options, backend="torch")
    assert found == {sequence: bench.alone(sequence) for sequence in sequences}


@pytest.mark.parametrize(
    ("method", "more"),
    [("causal, bridge", {}), ("masked, windows", {}), ("masked, windows", {"selection": "logit_gap"})],
    ids=str,
)
def test_an_exact_sequence_keeps_its_text_among_bridged_ones(method, more):
    bench = Bench(method, **more)
    bridged = bench.sequence(4, temperature=0.9)
    exact = replace(bench.sequence(6, 20), sampling=Sampling([0.9], 0, 0.9, 0, 1, 0))
    assert run(bench.scheduler(2), [bridged, exact])[exact] == bench.alone(exact)


@EVERY_METHOD
@pytest.mark.parametrize("while_reading", [False, True], ids=["decoding", "reading its prompt"])
def test_an_abort_frees_its_slot_and_changes_no_other(monkeypatch, queueing, method, while_reading):
    monkeypatch.setattr(engine_module, "PREFILL_CHUNK", 4)
    bench, steps = Bench(method), []
    scheduler, short, steady = bench.scheduler(2), bench.sequence(2, 1), bench.sequence(3, 60, 0.7)
    dropped, waiting = bench.sequence(40 if while_reading else 2, 60), bench.sequence(5)
    following = bench.sequence(dropped.prompt[:30], 8, 0.7)

    def abort(made):
        steps.append(None)
        if len(steps) == 4:
            assert bool(made[dropped]) != while_reading
            scheduler.abort(dropped)
            scheduler.abort(waiting)
            assert len(scheduler.engine.free) == 1

    made = run(scheduler, [short, steady, dropped, waiting, following], abort)
    assert [made[each] for each in (steady, following)] == [bench.alone(steady), bench.alone(following)]
    assert made[waiting] == [] and made[dropped] == bench.alone(dropped)[: len(made[dropped])]


@EVERY_METHOD
def test_a_nan_fails_one_sequence_and_spoils_neither_its_neighbour_nor_its_slot(queueing, method):
    bench, poison = Bench(method), factory.FULL_VOCAB - 1
    bench.target.model.embed_tokens.weight[poison] = math.nan
    sound = {"penalties": Penalties(suppressed=(poison,))}
    sequences = [
        bench.sequence([3] * 20 + [poison, 4]),
        bench.sequence(4, 30, **sound),
        bench.sequence([3] * 4, **sound),
    ]
    failed, *others = run(bench.scheduler(2), sequences).values()
    assert "hold NaN" in failed and others == [bench.alone(each) for each in sequences[1:]]


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("method", ["causal", "causal, bridge", "block, torch", "masked, tree"])
def test_a_next_turn_gets_its_slot_and_reads_only_what_is_new(queueing, method, family):
    target = (
        None if family == "qwen2" else factory.tiny_target(factory.FULL_VOCAB, family, num_hidden_layers=2)
    )
    bench = Bench(method, target)
    scheduler, first = bench.scheduler(3), [bench.sequence([n] + [7] * 20, 5 + n) for n in (1, 2, 3)]
    made = run(scheduler, first)
    turns = [bench.sequence(each.prompt + made[each] + [5, 6], 6, 0.8) for each in first[:0:-1]]
    newcomer = bench.sequence([3, 9, 9])
    assert run(scheduler, [newcomer, *turns]) == {each: bench.alone(each) for each in (newcomer, *turns)}
    assert scheduler.engine.reused_tokens == sum(len(each.prompt) - 3 for each in turns) + 1


def test_a_free_slot_is_filled_at_once_and_a_long_prompt_holds_up_no_other(monkeypatch):
    monkeypatch.setattr(engine_module, "PREFILL_CHUNK", 10)
    bench, progress = Bench("plain"), []
    sequences = [bench.sequence(3, 20), bench.sequence(3, 2), bench.sequence(41, 3)]
    run(bench.scheduler(2), sequences, lambda made: progress.append([len(x) for x in made.values()]))
    assert [each[0] for each in progress] == list(range(1, 21))
    assert [each[2] for each in progress[:9]] == [0, 0, 0, 0, 0, 1, 2, 3, 3]


def test_the_index_finds_the_longest_common_prefix():
    rng = np.random.default_rng(0)
    texts = [rng.choice([1, 2, 257], rng.integers(1, 9)) for _ in range(60)]
    index = PrefixIndex(block=1)
    for number, text in enumerate(texts):
        index.add(number, Text.of(text))

    def shared(a, b):
        return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))

    for prompt in (rng.choice([1, 2, 257], 9).tolist() for _ in range(100)):
        number, length = index.best(Text.of(prompt))
        assert length == shared(prompt[:-1], texts[number][:-1])
        assert length == max(shared(prompt[:-1], x[:-1]) for x in texts)
    assert index.best(Text.of([3, 1])) == (None, 0)


def reused(scheduler, sequences):
    """Each one's tokens, and how much of its prompt was not read."""
    made, spared = {each: [] for each in sequences}, {}
    for sequence in sequences:
        scheduler.submit(sequence)
    while scheduler.busy:
        for delta in scheduler.step(run_ahead=True).deltas():
            made[delta.sequence], spared[delta.sequence] = made[delta.sequence] + delta.tokens, delta.reused
    return list(made.values()), [spared[each] for each in sequences]


@pytest.mark.parametrize("method", ["causal", "block, torch", "masked, tree"])
def test_chats_that_share_a_system_prompt_keep_their_own_texts(queueing, method):
    bench, system = Bench(method), [7, 8] * 10
    scheduler, texts = bench.scheduler(2), {n: [*system, n] for n in (1, 2)}
    for turn, n in enumerate([1, 2, 1, 2, 1]):
        sequence = bench.sequence([*texts[n], 5, 6], 4)
        (made,), (spared,) = reused(scheduler, [sequence])
        assert made == bench.alone(sequence)
        assert spared == [0, len(system), len(texts[n]) - 1][min(turn, 2)]
        texts[n] = sequence.prompt + made


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
@pytest.mark.parametrize("method", ["causal", "causal, bridge", "block, torch"])
def test_a_prompt_that_several_share_is_read_once(queueing, method, family):
    target = None if family == "qwen2" else factory.tiny_target(factory.FULL_VOCAB, family)
    bench = Bench(method, target)
    first = bench.sequence(50, 12, 0.9)
    sequences = [replace(first, stream=n) for n in range(4)]
    made, spared = reused(bench.scheduler(3), sequences)
    assert made == [bench.alone(each) for each in sequences] and spared == [0, 49, 49, 49]


@pytest.mark.parametrize("has_ended", [False, True], ids=["while it decodes", "after it has ended"])
@pytest.mark.parametrize("method", ["causal", "block, torch"])
def test_a_guess_at_a_prompt_learns_only_of_whole_blocks(method, has_ended):
    bench = Bench(method)
    other, scheduler = (
        bench.sequence(2 * BLOCK + 9, 2 if has_ended else 900),
        bench.scheduler(12, block=BLOCK),
    )
    scheduler.submit(other)
    while not scheduler.step().deltas() or (has_ended and scheduler.busy):
        pass
    for right in (1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 7):
        scheduler.submit(guess := bench.sequence([*other.prompt[:right], 0, 0], 1))
        while not (own := [each for each in scheduler.step().deltas() if each.sequence is guess]):
            pass
        assert (own[0].reused, own[0].tokens) == (right - right % BLOCK, bench.alone(guess))


def test_the_text_that_is_chosen_does_not_depend_on_a_part_of_a_block():
    """Texts differ in how much of them the drafter has read, so the choice could show in what is reused."""
    index, head = PrefixIndex(BLOCK), [1] * BLOCK
    for number in range(4):
        index.add(number, Text.of(head + [number] * 9))
    assert len({index.best(Text.of([*head, token, token, 9, 9])) for token in range(6)}) == 1


def test_a_whole_text_is_shared_to_the_token_but_nothing_is_across_salts():
    bench = Bench("causal")
    scheduler, first = bench.scheduler(4, block=BLOCK), bench.sequence(BLOCK + 20, 5, salt="a")
    (made,), _ = reused(scheduler, [first])
    turns = [bench.sequence(first.prompt + made + [5, 6], salt=salt) for salt in ("", "b", "a")]
    assert [reused(scheduler, [each])[1] for each in turns] == [[0], [0], [BLOCK + 24]]
    together = [replace(first, salt=salt) for salt in ("c", "d", "c")]
    assert reused(scheduler, together) == ([made] * 3, [0, 0, BLOCK + 19])


def test_a_prefix_is_copied_before_its_slot_is_given_away():
    bench = Bench("causal, torch")
    scheduler, first = bench.scheduler(2), [bench.sequence([n] * 20, 2 * n) for n in (1, 2)]
    reused(scheduler, first)
    crossed = [bench.sequence([n] * 5 * n + [9] * 5) for n in (2, 1)]
    assert reused(scheduler, crossed) == ([bench.alone(each) for each in crossed], [10, 0])
    alike = [bench.sequence([2] * 8 + [n] * 5) for n in (3, 4)]
    assert reused(scheduler, alike) == ([bench.alone(each) for each in alike], [8, 8])


def test_the_shortest_prompt_answers_first_and_a_long_one_can_be_left_half_read(monkeypatch):
    monkeypatch.setattr(engine_module, "PREFILL_CHUNK", 10)
    bench = Bench("plain")
    scheduler, long, short = bench.scheduler(2), bench.sequence([1] * 90), bench.sequence([2] * 15)
    scheduler.submit(long)
    scheduler.submit(short)
    assert [[each.sequence for each in scheduler.step().deltas()] for _ in range(2)] == [[], [short]]
    scheduler.abort(long)
    assert len(scheduler.engine.free) == 1
