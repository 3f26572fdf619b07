"""Where "auto" is not sized on the host, as on a GPU, a round's busy slots share its rows."""

import contextlib
import inspect
import random
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from bench import workloads
from bench.models import HYBRIDS
from poebridge_fast import backends, fast_generate
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.engine import graphs, tree
from poebridge_fast.engine.busy import Bucket, buckets_of
from poebridge_fast.engine.constraints import Masks
from poebridge_fast.engine.engine import LONE_GPU_CHUNK, PREFILL_CHUNK, Engine
from poebridge_fast.engine.method import Runtime
from poebridge_fast.engine.scheduler import Scheduler
from poebridge_fast.engine.sequence import Penalties, Workload
from poebridge_fast.engine.state import DeviceState, Reading
from poebridge_fast.engine.tree import TreeMethod
from poebridge_fast.host.planning import plan
from poebridge_fast.models.decoder.stores import DeltaStates
from poebridge_fast.models.drafters import base
from poebridge_fast.models.drafters.causal import CausalDraftModel
from poebridge_fast.models.drafters.lookup import LOOKUP
from poebridge_fast.models.pair import Pair
from poebridge_fast.models.vocabulary import Vocabulary
from poebridge_fast.models.weights.formats import Linear, WeightFormat

from .. import drafters, factory
from ..engines import Uncaptured
from . import test_capture_safety, test_overlap, test_scheduler
from .test_capture_safety import RecordingGraphs
from .test_constraints import constrained
from .test_scheduler import Bench

no_gradients, queueing = test_scheduler.no_gradients, test_scheduler.queueing
recorded_launches, as_on_a_gpu = test_capture_safety.recorded_launches, test_overlap.as_on_a_gpu
KINDS = ["lookup", "causal", "block", *drafters.CONDITIONED]
FREE_ROWS, WHOLE_TREE = 32, 16
BUCKETS = [Bucket(1, 16), Bucket(2, 16), Bucket(4, 8), Bucket(8, 4)]


@pytest.fixture(autouse=True)
def few_free_rows(monkeypatch):
    monkeypatch.setattr(base, "_is_on_host", lambda *_: False)
    monkeypatch.setattr(WeightFormat, "free_rows", FREE_ROWS)


@pytest.fixture
def rounds(monkeypatch):
    """The key of each round that is launched."""
    keys, launch = [], TreeMethod._launch
    monkeypatch.setattr(TreeMethod, "_launch", lambda self, *a: keys.append(a[0]) or launch(self, *a))
    return keys


class Shared(Bench):
    """A pair whose whole tree has `WHOLE_TREE` rows. Its causal drafter is the target itself."""

    def __init__(self, kind, target=None, backend="torch", **options):
        self.target = target or factory.full_target()
        own = {"lookup": LOOKUP, "causal": CausalDraftModel(self.target, None)}
        self.draft = own[kind] if kind in own else drafters.full(kind, self.target)
        if kind != "lookup":
            self.draft.spec = replace(self.draft.spec, trees=(base.Shape(WHOLE_TREE, 6),) * 2)
        self.options = self.draft.options(self.target.device, backend=backend, **options)
        self.pair = Pair(self.target, self.draft, Vocabulary.of(self.target, None), frozenset())

    def engine(self, slots=8, length=40, **runtime):
        method, _, workload, _ = plan(self.pair, self.draft, Workload(self.options, slots, 1, length, 20))
        return Engine(method(self.pair, workload, Runtime(**runtime)))

    def plain(self, sequence):
        return Bench("plain", self.target, backend="torch").alone(sequence)


def chunks_of(engine, sequence, slot):
    engine.admit(sequence, slot)
    chunks = []
    while engine.busy:
        chunks += [delta.tokens for delta in engine.step(run_ahead=True).deltas()]
    return chunks


def come_and_go(engine, first, others, slot=5):
    """`first` begins alone in this slot. The others then join at once, and it outlasts them."""
    made, waiting = defaultdict(list), list(others)
    engine.admit(first, slot)
    while engine.busy:
        for delta in engine.step(run_ahead=True).deltas():
            assert delta.error is None
            made[delta.sequence] += delta.tokens
        while waiting and made[first]:
            engine.admit(waiting.pop())
    return [made[each] for each in (first, *others)]


def test_buckets():
    assert buckets_of(8, WHOLE_TREE, FREE_ROWS) == BUCKETS
    assert buckets_of(6, 64, 128) == [(1, 64), (2, 64), (4, 32), (6, 21)]
    assert buckets_of(1, 64, 128) == [(1, 64)] and buckets_of(8, 64, None) == [(8, 64)]


@pytest.mark.parametrize(
    ("options", "slots", "wanted"),
    [
        ({}, 8, BUCKETS),
        ({}, 9, [(9, 1)]),
        ({"tree_size": 16}, 8, [(8, 16)]),
        ({"mixture_weight": 0.5}, 8, [(8, 16)]),
    ],
    ids=["auto", "no tree for a full batch", "a given size", "the bridge"],
)
def test_only_an_exact_tree_of_no_given_size_follows_the_busy_slots(options, slots, wanted):
    assert Shared("causal", **options).engine(slots).method.buckets == wanted


def test_a_model_on_its_own_forward_keeps_each_slots_share():
    bench = Shared("causal", factory.tiny_target(12, "gpt2"))
    assert bench.engine().method.buckets == [(8, 4)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_lone_sequence_in_any_slot_gets_the_rounds_of_an_engine_of_its_own(queueing, rounds, kind):
    bench = Shared(kind)
    sequence, engine = bench.sequence([3, 4, 5, 3, 4], 24), bench.engine()
    wanted = chunks_of(bench.engine(1), sequence, 0)
    assert chunks_of(engine, sequence, 5) == chunks_of(engine, sequence, 2) == wanted
    assert {key.draft.bucket for key in rounds} == {(1, WHOLE_TREE)}


@pytest.mark.parametrize("kind", KINDS)
def test_texts_stay_the_same_as_slots_come_and_go(queueing, rounds, kind):
    bench = Shared(kind)
    penalties = Penalties(biases=((5, 2.0),), presence=0.3, frequency=0.7)
    first = bench.sequence(4, 70, 0.3, seed=3, penalties=penalties)
    others = [*bench.mixture(), bench.sequence(2, 30, 1.0, seed=4)]
    assert come_and_go(bench.engine(), first, others) == [bench.plain(x) for x in (first, *others)]
    assert {key.draft.bucket for key in rounds} == set(BUCKETS)


@pytest.mark.parametrize("kind", ["lookup", "causal", "block", "eagle3"])
def test_slots_that_fill_a_bucket_keep_their_prompts_and_prefixes(as_on_a_gpu, monkeypatch, kind):
    """Sequences join, share prefixes and are aborted at random, while rounds are queued."""
    monkeypatch.setattr("poebridge_fast.engine.engine.PREFILL_CHUNK", 5)
    monkeypatch.setattr("poebridge_fast.engine.method.HEADROOM", 1)
    bench, draw = Shared(kind, factory.full_target(layers=1)), random.Random(0)
    engine, launch, fillers = bench.engine(), TreeMethod._launch, []

    def checked(method, key, host):
        state, count = method.state, key.draft.bucket.slots
        assert state.active.sum() <= count
        if key.draft.max_gain is not None:
            assert (state.chunk_len * state.active).max() <= key.draft.max_gain
        if (slots := state.busiest(count).slots) is not None:
            fillers.extend(b for b in slots.tolist() if engine.is_reading(b) or b in engine.cached)
        return launch(method, key, host)

    monkeypatch.setattr(TreeMethod, "_launch", checked)
    scheduler, made, aborted = Scheduler(engine, 1), {}, set()
    while len(made) < 14 or scheduler.busy:
        if len(made) < 14 and draw.random() < 0.6:
            text = draw.choice([[], *(each.prompt + tokens for each, tokens in made.items())])[:40]
            prompt = text + [draw.randrange(1, 40) for _ in range(draw.randrange(1, 14))]
            sequence = bench.sequence(prompt, draw.randrange(1, 30), draw.choice([0, 0.5]), seed=len(made))
            made[sequence] = []
            scheduler.submit(sequence)
        if made and draw.random() < 0.1:
            aborted.add(sequence := draw.choice(list(made)))
            scheduler.abort(sequence)
        for delta in scheduler.step(run_ahead=True).deltas():
            made[delta.sequence] += delta.tokens
    assert fillers and engine.reused_tokens
    for sequence, tokens in made.items():
        assert tokens == bench.plain(sequence)[: len(tokens) if sequence in aborted else None]


def test_a_drafter_on_another_device_finds_the_same_slots(as_on_a_gpu, monkeypatch, rounds):
    bench = Shared("causal")
    first, others = bench.sequence(4, 50, 0.3, seed=3), bench.mixture()
    wanted, together = come_and_go(bench.engine(), first, others), len(rounds)
    monkeypatch.setattr(DeviceState, "on", lambda x, to: DeviceState(*x.token_ids.shape, len(x.chunk), to))
    assert come_and_go(bench.engine(), first, others) == wanted
    assert {key.draft.bucket for key in rounds[together:] if not key.draft.inline} == set(BUCKETS)


@pytest.mark.parametrize("kind", ["causal", "eagle3", "dspark"])
def test_a_drafter_reads_all_of_a_long_chunk_before_a_small_tree(as_on_a_gpu, monkeypatch, kind):
    """Its logits at each root are those that it gives for that text as a prompt."""
    bench, roots = Shared(kind), {}
    first = bench.sequence([6] * 40, 48, penalties=Penalties(biases=((6, 99.0),)))  # easy for the lookup

    def watch(engine):
        model = engine.method.proposer.model
        propose = model.propose

        def noting(state, *arguments):
            d = propose(state, *arguments)
            for b in ((state.prompt_len >= 40) & state.active).nonzero()[:, 0].tolist():
                roots.setdefault(int(state.length[b]), []).append(d[b, 0].clone())
            return d

        monkeypatch.setattr(model, "propose", noting)
        return engine

    come_and_go(watch(bench.engine()), first, [bench.sequence(2, 2) for _ in range(7)])
    lengths = list(roots)
    assert lengths[2] - lengths[1] > 4 >= lengths[3] - lengths[2]
    for length in lengths:
        chunks_of(watch(bench.engine(1)), bench.sequence([6] * length, 1), 0)
        torch.testing.assert_close(*roots[length])


@pytest.mark.parametrize("kind", ["lookup", "causal"])
def test_constraints_and_logprobs_reach_their_own_slots(queueing, kind):
    bench = Shared(kind)
    sequences = [bench.sequence(3 + n, 25 - 8 * n, 0.9, seed=n, top_logprobs=1) for n in range(3)]
    engine, made, chances = bench.engine(), defaultdict(list), defaultdict(list)
    for slot, sequence in zip((6, 1, 4), sequences, strict=True):
        engine.admit(constrained(sequence), slot)
    while engine.busy:
        for delta in engine.step(run_ahead=True).deltas():
            made[delta.sequence.seed] += delta.tokens
            chances[delta.sequence.seed] += [each.chosen for each in delta.logprobs]
    for n, sequence in enumerate(sequences):
        assert made[n] == bench.plain(constrained(sequence))
        rows = bench.target(torch.tensor([sequence.prompt + made[n]])).logits[0, 2 + n : -1].log_softmax(-1)
        assert chances[n] == pytest.approx(rows[range(len(rows)), made[n]].tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("busy", [1, 2, 3, 8])
def test_no_matmul_has_more_than_the_free_rows(as_on_a_gpu, monkeypatch, kind, busy):
    bench, rows, multiply = Shared(kind, factory.full_target(layers=1)), set(), Linear.__call__
    engine = bench.engine()
    for slot in range(busy):
        engine.admit(bench.sequence(3, 30), 7 - slot)
    engine.prefill()
    monkeypatch.setattr(Linear, "__call__", lambda *a: rows.add(a[1][..., 0].numel()) or multiply(*a))
    engine.step()
    engine.step()
    assert max(rows) == (WHOLE_TREE if busy == 1 else FREE_ROWS)


def test_a_batch_has_the_same_rounds_and_scores_whether_or_not_they_are_queued_early(as_on_a_gpu, rounds):
    bench, prompts = Shared("causal"), factory.random_prompts(5, 2, 9, 3, 4)
    sampled = {"do_sample": True, "seed": 3, "max_new_tokens": 60, "backend": "torch"}
    ends = torch.tensor([12, 60, 20, 40, 13])
    stops = {"stopping_criteria": [lambda ids, _: ids.shape[1] >= ends]}
    arguments = prompts | sampled | stops | {"eos_token_id": 99, "pad_token_id": 0}
    found = fast_generate(bench.target, draft_model=bench.draft, **arguments)
    early = rounds.copy()
    rounds.clear()
    scored = {"output_scores": True, "return_dict_in_generate": True}
    in_turn = fast_generate(bench.target, draft_model=bench.draft, **arguments, **scored)
    wanted = autoregressive_generate(bench.target, **arguments, **scored)
    assert torch.equal(found, wanted.sequences) and torch.equal(in_turn.sequences, found)
    is_made = torch.arange(9, 60)[:, None] < ends
    scores = (torch.stack(each.scores)[is_made] for each in (in_turn, wanted))
    torch.testing.assert_close(*scores, atol=1e-4, rtol=1e-4)
    assert [key.draft for key in rounds] == [key.draft for key in early[: len(rounds)]]
    assert {key.draft.bucket.slots for key in rounds} == {1, 2, 4, 5}


class Noting(set):
    """A graph runner that notes the keys that it would capture."""

    def run(self, step, key, capturable):
        if capturable:
            self.add(key)
        return step(key)


@pytest.mark.parametrize("kind", ["lookup", "causal", "block"])
def test_after_warm_up_no_bucket_or_constraint_needs_a_new_graph(as_on_a_gpu, kind):
    bench, keys = Shared(kind, factory.full_target(layers=1)), Noting()
    engine = bench.engine(length=500, graphs=lambda *_: keys)
    engine.warm_up([bench.sequence(2)], constraints=True)
    warmed = set(keys)
    keys.clear()
    for ask in (lambda each: each, constrained):
        come_and_go(engine, ask(bench.sequence(470, 40)), [bench.sequence(2, 1 + 2 * n) for n in range(7)])
    assert len(keys) > 12 and keys <= warmed
    # For each of two bounds on the length and four buckets, a whole round and three stages. Small trees may
    # follow a causal drafter's longer chunks, and the lookup's trees do not depend on the length.
    assert len(warmed) == 2 * 4 * 4 + {"lookup": -4, "causal": 2 * 2 * 3, "block": 0}[kind]


@pytest.mark.parametrize("method", ["plain", "causal, bridge", "masked, tree", "masked, windows"])
def test_warm_up_covers_the_constraints_of_every_other_method(as_on_a_gpu, method):
    bench, keys = Bench(method, factory.full_target(layers=1), backend="torch"), Noting()
    engine = Shared.engine(bench, 2, graphs=lambda *_: keys)
    engine.warm_up([bench.sequence(2)], constraints=True)
    warmed, sequence = set(keys), bench.sequence(5)
    made = [token for chunk in chunks_of(engine, constrained(sequence), 1) for token in chunk]
    assert keys == warmed and made == bench.alone(constrained(sequence))


def test_a_drafter_on_its_own_forward_adds_no_graph_for_each_length(as_on_a_gpu):
    bench, keys = Bench("causal", backend="torch"), Noting()
    bench.draft = drafters.tiny_causal(factory.FULL_VOCAB, "gpt2")
    bench.pair = Pair(bench.target, bench.draft, Vocabulary.of(bench.target, None), frozenset())
    engine = Shared.engine(bench, graphs=lambda *_: keys)
    assert len(chunks_of(engine, bench.sequence(3, 12), 5)) > 2 and len(keys) == 1


@pytest.mark.kernels
@pytest.mark.skipif(torch.cuda.is_available(), reason="real capture is tested")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ask", [lambda each: each, constrained], ids=["one graph", "in stages"])
def test_a_buckets_graphs_can_be_replayed_for_any_slots(monkeypatch, kind, ask):
    class Stages(RecordingGraphs):
        def run(self, step, key, capturable):
            return super().run(step, key, capturable) if capturable else step(key)

    monkeypatch.setattr(base, "LEAST_TREE", 1)
    monkeypatch.setattr(WeightFormat, "free_rows", 6)
    target, recorded = factory.full_target(layers=1), Stages()
    bench = Shared(kind, target, "triton", verify_window_size=2)
    engine = bench.engine(3, graphs=lambda *_: recorded)
    for n, slot in enumerate((2, 0, 1)):
        penalties = Penalties(1.1 + n, (n,), biases=((n, 1.0),), presence=0.1 + n)
        sequence = bench.sequence(2 + n, 1 + (n == 0), 0.9, seed=n, penalties=penalties)
        made = [token for chunk in chunks_of(engine, ask(sequence), slot) for token in chunk]
        assert made == bench.plain(ask(sequence))
    assert len(recorded.runs) == (3 if ask is constrained else 1)
    for runs in recorded.runs.values():  # the first run of a stage makes the buffers that carry its results
        assert len(runs) > 2 and all(each == runs[1] for each in runs[1:])


def variant_of(kernel, *arguments, grid, warmup, **options):
    """All that Triton compiles a kernel anew for."""
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | options
    parameters, plain = inspect.signature(kernel.fn).parameters, kernel.kwargs["do_not_specialize"] or ()
    unaligned = kernel.kwargs["do_not_specialize_on_alignment"] or ()

    def kind_of(name, x):
        if name not in parameters or "constexpr" in str(parameters[name].annotation):
            return x
        if torch.is_tensor(x):
            return x.dtype, name in unaligned or x.storage_offset() * x.element_size() % 16 == 0
        return (x == 1, x % 16 == 0) if isinstance(x, int) and name not in plain else type(x)

    return kernel.__name__, *((name, kind_of(name, x)) for name, x in given.items())


@pytest.mark.kernels
@pytest.mark.skipif(torch.cuda.is_available(), reason="it notes the launches of Triton's interpreter")
@pytest.mark.parametrize("kind", ["block", "causal", "eagle3", "hybrid", "experts"])
def test_after_warm_up_no_bucket_or_constraint_needs_a_new_kernel(monkeypatch, kind):
    """On meta tensors of the true shapes. No round is read, so the host ends the sequences."""
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.undo()  # for the true sizes of trees
    h100 = SimpleNamespace(get_current_target=lambda: SimpleNamespace(backend="cuda", arch=90))
    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=h100))
    variants, setting = set(), workloads.Setting(prefix=4000, batch=8, busy=8)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *a, **k: variants.add(variant_of(*a, **k)))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(tree, "on_host", lambda *xs: lambda: [torch.zeros_like(x, device="cpu") for x in xs])
    monkeypatch.setattr(Masks, "fill", lambda *_: None)
    monkeypatch.setattr(Reading, "wait", lambda _: None)
    monkeypatch.setattr(DeltaStates, "snapshot", lambda *_: None)  # it reads the device
    layers = {"num_hidden_layers": 2} | ({"full_attention_interval": 2} if kind in HYBRIDS else {})
    models = workloads.random_models(kind, False, torch.device("meta"), **layers)
    engine, (long, *_) = workloads.engine_for(
        models, setting, Runtime(backends.choose("triton", torch.device("cpu")), Uncaptured)
    )
    workload = engine.method.workload
    engine.reset(replace(workload, options=replace(workload.options, reuse_prefix=True)))  # as a server's
    engine.warm_up([replace(long, prompt=[0, 0])], constraints=True)
    warmed = set(variants)
    for slot, length in zip((5, 0, 7, 2, 3, 1, 4, 6), (9, 70, 300, 700, 1050, 2070, 4000, 130), strict=True):
        engine.admit(constrained(replace(long, prompt=[0] * length)), slot)
        while engine.is_reading(slot):
            engine.prefill(LONE_GPU_CHUNK if slot == 5 else PREFILL_CHUNK)
        engine.launch()
    assert not variants - warmed and len(warmed) > 20


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_graphs_of_every_bucket_equal_eager(device, kind):
    bench = Shared(kind, factory.full_target(device=device, dtype=torch.bfloat16), "triton")
    first, others = bench.sequence(4, 70, 0.3, seed=3), bench.mixture()

    def answers():
        return come_and_go(bench.engine(), first, [constrained(others[0]), *others[1:]])

    with graphs.eager():
        wanted = answers()
    assert answers() == wanted
