"""tree_size="auto". The sizer runs against simulated costs here, so no test reads a clock."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch

from poebridge_fast import backends, fast_generate
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.engine.costs import Costs
from poebridge_fast.engine.paths import paths_of, tree_of
from poebridge_fast.engine.sequence import Workload
from poebridge_fast.engine.sizing import Source, TreeSizer
from poebridge_fast.models.decoder.native_decoder import NativeDecoder
from poebridge_fast.models.drafters.causal import CausalDraftModel
from poebridge_fast.models.drafters.lookup import LOOKUP
from poebridge_fast.models.traffic import Traffic

from .. import drafters, engines, factory

native = pytest.mark.skipif(not backends.has_native(), reason="needs the native kernels")


def simulate(seconds, step, claimed, true, tokens=400, seed=0):
    """The drafter's first guess is always token 0. Returns the speed-up, and the mean rows."""
    draw, sizer, made, spent, rows = random.Random(seed), TreeSizer(Costs(16, 0.1, 0.1), 16, True), 0, 0.0, []
    while made < tokens:
        steps = []

        def guess(paths, steps=steps):
            sizer.costs.time_step(step, is_first=not steps)
            steps.append(step)
            return [[(0, claimed), (1, (1 - claimed) / 3)]] * len(paths)

        paths, chunk = [(0,), *sizer.grow({0: 16}, [()], guess)], []
        while (0, *chunk) in paths:
            chunk.append(0 if draw.random() < true else 2)
        took = seconds(len(paths)) * draw.lognormvariate(0, 0.05)
        sizer.costs.time_pass(len(paths), took)
        sizer.learn({0: chunk})
        made, spent, rows = made + len(chunk), spent + took + sum(steps), [*rows, len(paths)]
    return made * seconds(1) / spent, np.mean(rows)


def best_chain(seconds, step, true):
    """The speed-up of the best fixed depth."""
    return max(
        sum(true**i for i in range(n)) * seconds(1) / (seconds(n) + (n - 1) * step) for n in range(1, 17)
    )


MACHINES = {
    "free rows": lambda rows: 0.1 + 0.001 * rows,
    "four free rows": lambda rows: 0.1 * max(1, rows / 4),
    "dear rows": lambda rows: 0.05 + 0.05 * rows,
}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("true", [0.6, 0.9])
def test_it_comes_close_to_the_best_fixed_tree(machine, true):
    speed_up, _ = simulate(MACHINES[machine], 0.008, 0.7, true, tokens=3000)
    assert speed_up > 0.9 * best_chain(MACHINES[machine], 0.008, true)


def test_rows_follow_their_cost_and_the_drafters_confidence():
    rows = [simulate(MACHINES[name], 0.004, 0.9, 0.9)[1] for name in MACHINES]
    assert rows[0] > 1.5 * rows[1] > 1.5 * rows[2]
    assert rows[0] > 1.5 * simulate(MACHINES["free rows"], 0.004, 0.4, 0.4)[1]


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("step", [0.01, 0.05])
@pytest.mark.parametrize(("claimed", "true"), [(0.95, 0.0), (0.05, 0.05), (0.5, 0.1)])
def test_a_poor_drafter_costs_under_five_percent(machine, step, claimed, true):
    assert simulate(MACHINES[machine], step, claimed, true, tokens=256)[0] > 0.95


def test_a_long_match_that_fails_at_first_does_not_end_the_lookup():
    sizer, rows = TreeSizer(Costs(16, 0.0, 0.0), 16, False), []
    for turn in range(12):
        paths = sizer.grow({0: 16}, [()], None, lambda _: {Source.MATCH: [(0, 0.95)]})
        sizer.learn({0: [1] if turn < 2 else [0] * (len(paths) + 1)})
        rows.append(len(paths))
    assert min(rows) > 0 and rows[-1] > 8


def test_rows_that_teach_the_lookup_count_for_more_until_its_guesses_keep_missing():
    def rows(recycles, hits):
        sizer, counts = TreeSizer(Costs(16, 0.0, 0.0), 16, False, recycles=recycles), []
        sizer.costs.passes = lambda rows, hope=0: 0.98 + 0.02 * rows
        offer = [(0, 0.2), *((token, 0.012) for token in range(1, 9))]
        for turn in range(200):
            counts.append(len(sizer.grow({0: 2}, [()], None, lambda _: {Source.RECYCLED: offer})))
            sizer.learn({0: [turn % 4 // 3, 9] if hits and turn % 2 else [9]})
        return counts[0], counts[-1]

    assert rows(recycles=False, hits=True) == (1, 1)
    assert rows(recycles=True, hits=True) == (9, 9)
    assert rows(recycles=True, hits=False) == (9, 0)


def test_a_change_in_the_machines_speed_is_not_taken_for_the_cost_of_rows():
    costs = Costs(16, 0.1, 0.1)
    for turn in range(200):
        rows = 1 + turn * 5 % 8
        costs.time_pass(rows, (0.1 + 0.01 * rows) * (1.6 if turn > 150 else 1))
    np.testing.assert_allclose(costs.passes(np.arange(1, 9)), (10 + np.arange(1, 9)) / 11, rtol=0.1)


def test_a_tree_keeps_within_each_sequences_limits_and_holds_no_stop_id():
    sizer = TreeSizer(Costs(24, 0.0, 0.0), 8, False)
    sizer.costs.passes = lambda rows, hope=0: np.ones_like(rows, dtype=float)
    paths = sizer.grow(
        {0: 8, 2: 2, 3: 1}, [(9,)] * 4, lambda nodes: [[(9, 0.5), (1, 0.3), (2, 0.2)]] * len(nodes)
    )
    assert [sum(path[0] == b for path in paths) for b in range(4)] == [7, 0, 2, 0]
    assert all(9 not in path and (len(path) == 2 or path[:-1] in paths) for path in paths)


def test_paths_become_a_tree_in_depth_first_order():
    paths = [(0,), (2,), (0, 5), (0, 6), (2, 1), (0, 6, 3), (0, 5, 4)]
    tree, rows = tree_of(paths, 3, torch.device("cpu"))
    assert tree.tokens[0].tolist() == [-1, 5, 4, 6, 3] and tree.ends[0].tolist() == [5, 3, 3, 5, 5]
    assert tree.sizes.tolist() == [5, 0, 2]
    assert paths_of(tree) == sorted(paths, key=lambda path: (path[0], rows[path]))


@pytest.mark.parametrize(
    ("device", "given", "slots", "wanted"),
    [
        ("cpu", {}, 64, ("auto", 15)),
        ("cpu", {"verify_window_size": 2}, 1, ("auto", 2)),
        ("cpu", {"tree_size": 8}, 64, (8, 3)),
        ("cpu", {"mixture_weight": 0.3}, 1, (4, 3)),
        ("cpu", {"backend": "triton"}, 1, (4, 3)),
        ("cuda", {"tree_size": "auto"}, 1, (64, 6)),
        ("cuda", {}, 8, (16, 6)),
        ("cuda", {}, 64, (1, 6)),
        ("cuda", {"mixture_weight": 0.3}, 64, (64, 6)),
    ],
    ids=str,
)
def test_where_auto_is_a_fixed_tree_it_shrinks_as_the_slots_grow(device, given, slots, wanted):
    draft, device = drafters.tiny_causal(), torch.device(device)
    found = draft.options_for(Workload(draft.options(device, **given), slots, 1, 1, 1), device)
    assert (found.tree_size, found.verify_window_size) == wanted


def test_refusals():
    with pytest.raises(ValueError, match="'auto' is for causal and block drafters"):
        factory.tiny_drafter().options(tree_size="auto")
    with pytest.raises(ValueError, match="tree_size must be an integer or 'auto', not 'big'"):
        drafters.tiny_causal().options(tree_size="big")


@pytest.fixture
def reads(monkeypatch):
    """For each native pass: the embedding's owner, and its rows."""
    found, read = [], NativeDecoder.read

    def noting(self, rows, *arguments, **more):
        found.append((self.weights.norm.weight.data_ptr(), rows.copy()))
        return read(self, rows, *arguments, **more)

    monkeypatch.setattr(NativeDecoder, "read", noting)
    return lambda model: [rows for owner, rows in found if owner == model.model.norm.weight.data_ptr()]


@native
def test_the_first_token_takes_no_pass_after_the_prefill(reads):
    target, draft = factory.full_target(), drafters.tiny_causal(48)
    arguments = factory.random_prompts(9) | {"max_new_tokens": 1}
    for generate in (partial(fast_generate, draft_model=draft), autoregressive_generate):
        generate(target, **arguments)  # the first call also checks the model
        before = len(reads(target))
        assert torch.equal(generate(target, **arguments), target.generate(**arguments))
        assert [len(rows) for rows in reads(target)[before:]] == [9]


@native
def test_a_causal_drafter_reads_only_new_nodes(reads):
    target = factory.counting_pair()[0]
    draft, options = CausalDraftModel(copy.deepcopy(target), None), {"tree_size": 5, "verify_window_size": 4}
    request = engines.request_for(target, torch.tensor([[0, 1, 2]]), draft, max_new_tokens=30, **options)
    engine = engines.engine_for(target, draft, request)
    next(engines.steps(engine, request))
    assert [rows["token"].tolist() for rows in reads(draft.model)[-5:]] == [[0, 1, 2], [2], [3], [4], [5]]


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gptj"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_each_guess_is_a_fresh_passes_even_after_undrafted_rounds(family, backend):
    target, draft = factory.full_target(), drafters.tiny_causal(48, family, spread=3)
    request = engines.request_for(
        target,
        **factory.random_prompts(9, 2),
        draft=draft,
        max_new_tokens=20,
        backend=backend,
        prompt_lookup_num_tokens=0,
    )
    engine = engines.engine_for(target, draft, request)
    for turn, _ in enumerate(engines.steps(engine, request)):
        engine.method._sizer._credit = -1.0
        if turn % 5 == 1 and turn < 15:
            siblings = [(1, 4), (0, 8)] if engine.method.proposer.model.branches else []
            for paths in ([(0,), (1,)], [(0, 5), (1, 6), *siblings], [(0, 5, 7)]):
                for (b, *tokens), row in zip(
                    paths,
                    engine.method.proposer.builder.guess(engine.method.state, paths, 1, 32),
                    strict=True,
                ):
                    text = engine.method.state.token_ids[b, : engine.method.state.length[b]].tolist() + tokens
                    torch.testing.assert_close(
                        row, draft.model(torch.tensor([text])).logits[0, -1], atol=1e-4, rtol=1e-4
                    )
    assert engine.draft_passes == 0


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_target_that_is_not_batch_invariant_gets_the_same_trees_in_every_call(family):
    target = factory.tiny_target(48, family, spread=6, num_hidden_layers=6)
    small = copy.deepcopy(target)
    draft, arguments = CausalDraftModel(small, None), factory.random_prompts(5) | {"max_new_tokens": 30}
    for name, p in draft.named_parameters():
        p.data += 0.01 * torch.randn_like(p) * ("norm" not in name)
    traces = [[], [], []]
    for trace in traces:
        found = fast_generate(target, draft_model=draft, backend="torch", trace=trace.append, **arguments)
    assert traces[0] == traces[1] == traces[2] and torch.equal(found, target.generate(**arguments))


def test_a_drafter_with_broken_logits_only_loses_its_guesses():
    target, draft = factory.full_target(), drafters.tiny_causal(48)
    draft.model.lm_head.weight.data[3] = torch.nan
    arguments = factory.random_prompts(4) | {"max_new_tokens": 6}
    assert torch.equal(fast_generate(target, draft_model=draft, **arguments), target.generate(**arguments))


def test_trees_are_smaller_where_rows_read_more_experts():
    model = factory.full_target("granitemoe", num_local_experts=64, num_experts_per_tok=2)
    sparse, dense = Traffic.of(model, True), Traffic.of(model, False)
    everything, experts = dense.bytes(), 2 * 64 * 3 * 48 * 32 * 4
    assert sparse.bytes() == pytest.approx(everything - experts * 62 / 64)
    assert sparse.bytes(10**6) == everything == dense.bytes(16)
    assert (sparse.most_rows, dense.most_rows) == (4, None)

    def rows(traffic):
        sizer = TreeSizer(Costs(16, 0.0, 0.0, traffic.growth), 16, False)
        return len(sizer.grow({0: 16}, [()], None, lambda path: {Source.MATCH: [(1, 0.3), (2, 0.3)]}))

    assert rows(sparse) < rows(dense)


def test_a_paused_lookup_resumes_when_the_text_begins_to_copy():
    target, _ = factory.counting_pair()
    request = engines.request_for(target, torch.tensor([[0]]), LOOKUP, max_new_tokens=40)
    engine = engines.engine_for(target, None, request)
    engine.method._sizer._credit = -100.0
    engine.method._new_sizer = lambda: engine.method._sizer
    engine.method._sizer.is_timed = False
    chunks = [len(step.chunk(0)) for step in engines.steps(engine, request)]
    assert chunks[:17] == [1] * 17 and chunks[17] > 1  # 0 to 11, and then the six tokens from 0 to 5 again
