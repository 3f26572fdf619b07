"""Sequences that move between engines, after a fault or at a rotary switch, keep their texts."""

import contextlib
import gc
import weakref
from dataclasses import replace

import pytest
import torch

from poebridge_fast import backends
from poebridge_fast.backends import pytorch
from poebridge_fast.engine.engine import Engine
from poebridge_fast.engine.sequence import Penalties
from poebridge_fast.hf import call
from poebridge_fast.hf.batching import batching
from poebridge_fast.hf.defaults import Defaults
from poebridge_fast.host import batcher as batcher_module
from poebridge_fast.host.batcher import Sizes
from poebridge_fast.models.drafters.lookup import LOOKUP

from .. import drafters, factory
from ..models.test_own_forward import DYNAMIC, LONGROPE

POISON = 13  # the seed of a sequence that makes a step raise


class Host:
    def __init__(self, target, kind=None, **options):
        self.target, self.draft = target, drafters.full(kind, target) if kind else LOOKUP
        self.options = call.take_options(target, self.draft, options)
        self.faults, self.together = 0, []  # for each step, the sequences that took part

    def sequence(self, length, budget, temperature=0, **more):
        prompt = torch.randint(1, self.target.config.vocab_size - 1, (length,)).tolist()
        own = replace(Defaults.of(self.target), do_sample=temperature > 0, temperature=temperature)
        return replace(own.sequence(prompt, budget, self.options), **more)

    def run(self, sequences, slots=4, between=lambda batcher: None, pool=None):
        """Each one's tokens, or None if it failed."""
        made, finished = {each: [] for each in sequences}, []
        with batching(self.target, self.draft, None, self.options, Sizes(slots, 99, 1, pool=pool)) as batcher:
            for sequence in sequences:
                batcher.submit(sequence, self.options)
            while any(each in batcher for each in sequences):
                self.faults += 1
                with contextlib.suppress(ZeroDivisionError):
                    deltas = [each for each in batcher.step() if each.sequence in made]
                    self.faults -= 1
                    self.together.append({each.sequence: len(made[each.sequence]) for each in deltas})
                    for sequence, tokens, is_finished, *_ in deltas:
                        made[sequence] += tokens
                        finished += [sequence] * is_finished
                between(batcher)
        assert len(set(finished)) == len(finished)
        return [made[each] if each in finished else None for each in sequences]

    def generated(self, sequence, **more):
        ids, budget = factory.padded([sequence.prompt]), sequence.max_new_tokens
        return self.target.generate(**ids, max_new_tokens=budget, do_sample=False, **more)[
            0, -budget:
        ].tolist()


def plant(monkeypatch, place, after=0):
    """That method of an engine raises while it holds a poisoned sequence with so many new tokens."""
    true = getattr(Engine, place)

    def faulty(engine, *arguments):
        for sequence, slot in engine._slots.items():
            made = sequence.resumed if engine.is_reading(slot) else engine.snapshot.new_tokens[slot]
            if sequence.seed == POISON and made >= after:
                raise ZeroDivisionError
        return true(engine, *arguments)

    monkeypatch.setattr(Engine, place, faulty)


@pytest.mark.parametrize(("place", "after"), [("prefill", 0), ("launch", 0), ("launch", 4)])
@pytest.mark.parametrize("kind", [None, "causal", "block"])
@pytest.mark.parametrize("queues_early", [False, True], ids=["", "queued early"])
def test_a_step_that_raises_fails_only_the_sequences_that_cause_it(
    monkeypatch, queues_early, kind, place, after
):
    if queues_early:
        monkeypatch.setattr(pytorch, "capturable", True)
        monkeypatch.setattr(backends, "has_native", lambda: False)
    host, penalties = (
        Host(factory.full_target(), kind, tree_size=4),
        Penalties(1.2, (), 9, (3,), (), 0.5, 0.3),
    )
    sound = [
        host.sequence(3, 20),
        host.sequence(9, 16, 0.9, seed=1, penalties=penalties),
        host.sequence(5, 8, 1.4, seed=2),
        host.sequence(2, 6),
    ]
    expected, (a, b) = host.run(sound), [host.sequence(4, 30, seed=POISON) for _ in range(2)]
    plant(monkeypatch, place, after)
    found = host.run([sound[0], a, sound[1], b, *sound[2:]])
    assert found == [expected[0], None, expected[1], None, *expected[2:]]


def test_clients_that_retry_for_ever_cost_an_answer_few_restarts(monkeypatch):
    host, retries = Host(factory.full_target(), tree_size=1), [None] * 3
    sound = [host.sequence(3, 12) for _ in range(6)]
    expected = host.run(sound)
    plant(monkeypatch, "launch")

    def retry(batcher):
        assert host.faults < 400
        for i, each in enumerate(retries):
            if each not in batcher:
                retries[i] = batcher.submit(host.sequence(2, 5, seed=POISON), host.options)

    assert host.run(sound, between=retry) == expected and host.faults > 6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [None, "causal", "block"])
def test_phi_3_is_batched_and_exact_on_both_sides_of_its_switch(kind):
    host = Host(factory.full_target("phi3", original_max_position_embeddings=24, sliding_window=None), kind)
    sizes = [(12, 40), (20, 35), (23, 2), (23, 3), (24, 9), (25, 9), (3, 4), (40, 9)]
    sequences = [host.sequence(*each) for each in sizes]
    # With a cache, transformers 5.17 loses the text at the switch. Later versions read it again, as we do.
    assert host.run(sequences, slots=8) == [host.generated(each, use_cache=False) for each in sequences]
    a, b = sequences[:2]
    shared = [len(a.prompt) + step[a] for step in host.together if a in step and b in step]
    assert min(shared) < 24 < max(shared)


@pytest.mark.filterwarnings("ignore:.*own forward", "ignore:each round makes one token")
@pytest.mark.parametrize("settings", [LONGROPE, DYNAMIC], ids=["longrope", "dynamic"])
def test_other_targets_are_batched_until_only_their_own_steps_are_right(settings):
    host = Host(factory.tiny_target(48, "llama", num_hidden_layers=2, **settings))
    sequences = [host.sequence(*each) for each in [(12, 30), (8, 30), (23, 5), (24, 5), (30, 5)]]
    assert host.run(sequences) == [host.generated(each) for each in sequences]
    assert any(step.keys() >= set(sequences[:2]) for step in host.together)


@pytest.mark.parametrize("kind", [None, "causal", "block"])
@pytest.mark.parametrize("goes_on", [True, False], ids=["raised", "discarded"])
def test_an_engine_that_failed_ahead_is_freed_without_a_collection(monkeypatch, goes_on, kind):
    """A server's engine takes most of a GPU, so the next would find no room beside it."""
    monkeypatch.setattr(pytorch, "capturable", True)
    monkeypatch.setattr(backends, "has_native", lambda: False)
    host, failed, launch = Host(factory.full_target(), kind, tree_size=4), [], Engine.launch
    sequence = host.sequence(3, 30, top_logprobs=1)  # so that each round is read before the next is queued

    def faulty(engine):
        if engine.snapshot.new_tokens.any() and not failed:
            failed.append(weakref.ref(engine.method))
            raise ZeroDivisionError
        launch(engine)

    monkeypatch.setattr(Engine, "launch", faulty)
    gc.disable()
    try:
        (made,) = host.run([sequence], between=lambda batcher: goes_on or batcher.abort(sequence))
        assert (made is not None) == goes_on and failed[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [None, "causal", "block"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text"])
def test_budgets_that_together_pass_the_pool_run_together_and_keep_their_texts(monkeypatch, family, kind):
    monkeypatch.setattr(batcher_module, "INSTALMENT", 7)
    host, penalties = Host(factory.full_target(family), kind), Penalties(1.2, (), 9, (3,), (), 0.5, 0.3)
    sequences = [
        host.sequence(9, 50),
        host.sequence(20, 40, 0.9, seed=1, penalties=penalties),
        host.sequence(3, 57, 1.2),
    ]
    expected, host.together = host.run(sequences), []
    assert host.run(sequences, pool=60) == expected
    assert max(map(len, host.together)) == 3
    with pytest.raises(ValueError, match="the 60 tokens that the caches hold"):
        host.run([host.sequence(30, 31)], pool=60)


def test_a_fault_in_a_pool_fails_only_its_own_sequence(monkeypatch):
    monkeypatch.setattr(batcher_module, "INSTALMENT", 7)
    host = Host(factory.full_target(), tree_size=4)
    sound = [host.sequence(5, 30), host.sequence(9, 20, 0.9)]
    expected = host.run(sound)
    plant(monkeypatch, "launch", 4)
    assert host.run([*sound, host.sequence(4, 30, seed=POISON)], pool=60) == [*expected, None]


@pytest.mark.parametrize("kind", [None, "causal"])
@pytest.mark.parametrize("added", [[], [7, 8]])
def test_an_interjection_comes_after_its_tokens_and_the_answer_goes_on_from_it(kind, added):
    class Late:
        after = 3

        def __call__(self, made):
            return added if len(made) == 5 else None

    host = Host(factory.full_target(), kind)
    sequence = host.sequence(6, 14, interjection=Late())
    head = host.generated(sequence)[:5] + added
    rest = host.generated(replace(sequence, prompt=sequence.prompt + head, max_new_tokens=14 - len(head)))
    assert host.run([sequence, replace(sequence, max_new_tokens=6)]) == [head + rest, (head + rest)[:6]]
