"""What a sequence can ask for beside sampling: a constraint, OpenAI's penalties and log-probabilities."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from poebridge_fast.engine import graphs
from poebridge_fast.engine.constraints import Masks
from poebridge_fast.engine.engine import Engine
from poebridge_fast.engine.method import Runtime
from poebridge_fast.engine.scheduler import Scheduler
from poebridge_fast.engine.sequence import Penalties, Workload
from poebridge_fast.host.planning import plan

from .. import factory
from . import test_capture_safety, test_scheduler
from .test_capture_safety import RecordingGraphs
from .test_scheduler import EVERY_METHOD, Bench, run

no_gradients, queueing = test_scheduler.no_gradients, test_scheduler.queueing
recorded_launches = test_capture_safety.recorded_launches
EXACT = ["causal", "causal, torch", "block", "masked, tree", "plain"]


def rule(text):
    """It depends on the whole text. Every fifth token is forced."""
    tokens = np.arange(factory.FULL_VOCAB)
    return tokens == sum(text) % 40 if len(text) % 5 == 4 else (tokens + sum(text)) % 3 > 0


class Rule:
    def __init__(self, allows=rule):
        self._allows, self.text, self.error = allows, (), None

    def allowed(self, path):
        whole = self.text + path
        assert all(self._allows(whole[:i])[whole[i]] for i in range(len(self.text), len(whole)))
        return np.packbits(self._allows(whole), bitorder="little")

    def advance(self, tokens):
        self.text += tuple(tokens)


def constrained(sequence):
    return replace(sequence, constraint=Rule())


def stepwise(target, sequence, adjust):
    """Greedy, through transformers' forward. `adjust` changes the logits after the new tokens."""
    made = []
    for _ in range(sequence.max_new_tokens):
        logits = target(torch.tensor([sequence.prompt + made])).logits[0, -1]
        adjust(made, logits)
        made.append(int(logits.argmax()))
    return made


def mask(made, logits):
    logits[~torch.from_numpy(rule(made))] = -torch.inf


@pytest.mark.parametrize("method", [*EXACT, "masked, windows"])
def test_greedy_text_is_the_targets_own_under_the_mask(queueing, method):
    bench = Bench(method, mixture_weight=0)
    sequences = [constrained(bench.sequence(6, 25)), bench.sequence(3, 25), constrained(bench.sequence(1, 9))]
    wanted = [stepwise(bench.target, x, mask if x.constraint else lambda *_: None) for x in sequences]
    assert list(run(bench.scheduler(2), sequences).values()) == wanted


@pytest.mark.parametrize("method", EXACT[:-1])
def test_a_seed_gives_the_text_of_plain_decoding(method):
    bench = Bench(method)
    sequence = bench.sequence(4, 40, 1.2, (9, 0.9, 0), seed=5)
    assert bench.alone(constrained(sequence)) == Bench("plain", bench.target).alone(constrained(sequence))


@EVERY_METHOD
def test_it_holds_among_others_and_changes_none_of_them(queueing, method):
    bench = Bench(method)
    sequences = bench.mixture()

    def asked():
        return [constrained(x) if i % 3 == 1 else x for i, x in enumerate(sequences)]

    found = list(run(bench.scheduler(3), asked()).values())
    assert found == [bench.alone(each) for each in asked()]
    assert all(rule(text[:i])[token] for text in found[1::3] for i, token in enumerate(text))


def test_forced_tokens_come_many_to_a_round():
    bench = Bench("causal", backend="torch")
    script = Rule(lambda text: np.arange(factory.FULL_VOCAB) == len(text) * 7 % 41)
    scheduler, rounds = bench.scheduler(1), []
    (made,) = run(scheduler, [bench.sequence(3, 60, constraint=script)], rounds.append).values()
    assert made == [i * 7 % 41 for i in range(60)] and len(rounds) < 20


@pytest.mark.parametrize("method", ["causal", "block, torch", "plain"])
def test_a_dead_end_fails_only_its_own_sequence(queueing, method):
    bench, stuck = Bench(method), Rule(lambda text: rule(text) & (len(text) < 3))
    stuck.error = "no way on"
    sequences = [bench.sequence(3, constraint=stuck), bench.sequence(4, 20), bench.sequence(2)]
    failed, *others = run(bench.scheduler(2), sequences).values()
    assert failed == "no way on" and others == [bench.alone(each) for each in sequences[1:]]


@pytest.mark.parametrize("method", [*EXACT, "masked, windows"])
def test_biases_and_the_presence_and_frequency_penalties(queueing, method):
    bench = Bench(method, mixture_weight=0)
    given = [
        Penalties(biases=((5, 9.0), (7, 8.5)), presence=0.3, frequency=0.7),
        Penalties(presence=-0.4),
        Penalties(),
        Penalties(frequency=1.5),
    ]

    def penalised(penalties):
        def adjust(made, logits):
            for token, bias in penalties.biases:
                logits[token] += bias
            for token, count in Counter(made).items():
                logits[token] -= penalties.presence + count * penalties.frequency

        return adjust

    sequences = [bench.sequence([5, 7, 5, n], 20, penalties=each) for n, each in enumerate(given)]
    wanted = [stepwise(bench.target, each, penalised(each.penalties)) for each in sequences]
    assert list(run(bench.scheduler(2), sequences).values()) == wanted and len(set(wanted[0])) > 2


@EVERY_METHOD
def test_logprobs_are_the_targets_own_before_every_setting(queueing, method):
    bench = Bench(method)
    asking = constrained(bench.sequence(5, 15, 0.8, (4, 1, 0), penalties=Penalties(1.5), top_logprobs=3))
    scheduler, made, found = bench.scheduler(2), [], []
    for sequence in (bench.sequence(2, 3), bench.sequence(4, 40), asking):
        scheduler.submit(sequence)
    while scheduler.busy:
        for delta in scheduler.step(run_ahead=True).deltas():
            assert len(delta.logprobs) == len(delta.tokens) * (delta.sequence is asking)
            made, found = made + delta.tokens * (delta.sequence is asking), found + delta.logprobs
    rows = bench.target(torch.tensor([asking.prompt + made])).logits[0, 4:-1].log_softmax(-1)
    assert len(made) == 15
    for row, token, (chosen, top) in zip(rows, made, found, strict=True):
        assert chosen == pytest.approx(float(row[token]), abs=1e-4)
        assert [token for token, _ in top] == row.topk(3).indices.tolist()


def everything(bench, n):
    penalties = Penalties(biases=((n, 1.0),), presence=0.1 + n, frequency=0.2)
    return constrained(bench.sequence(2 + n, 3, 0.9, seed=n, penalties=penalties, top_logprobs=n))


@pytest.mark.kernels
@pytest.mark.skipif(torch.cuda.is_available(), reason="real capture is tested")
@pytest.mark.parametrize(
    ("method", "stages"),
    [
        ("block, torch", ["_rows_to_read", "_score", "_walk"]),
        pytest.param("masked, windows", ["_draft", "_verify"], marks=pytest.mark.slow),
        ("plain", ["_draw"]),
    ],
)
def test_each_stage_of_a_constrained_round_can_be_replayed(method, stages):
    """Its first run makes the buffers that carry its results. As in a capture, the second must find them."""

    class Stages(RecordingGraphs):
        def run(self, step, key, capturable):
            return super().run(step, key, capturable) if capturable else step(key)

    small = {"backend": "triton", "n_parallel_samples": 2} | ({"tree_size": 3} if "block" in method else {})
    bench, recorded = Bench(method, factory.full_target(layers=1), **small), Stages()
    workload = Workload(bench.options, 1, len(bench.options.temperatures(1)), 1, 20)
    kind, _, workload, _ = plan(bench.pair, bench.draft, workload)
    scheduler = Scheduler(Engine(kind(bench.pair, workload, Runtime(graphs=lambda *_: recorded))))
    found = run(scheduler, [everything(bench, n) for n in range(2)])
    assert all(rule(text[:i])[token] for text in found.values() for i, token in enumerate(text))
    staged = {key: runs for key, runs in recorded.runs.items() if isinstance(key, tuple)}
    assert [name for name, _ in staged] == stages
    assert all(len(runs) > 2 and all(each == runs[1] for each in runs[1:]) for runs in staged.values())


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["block, torch", "causal, bridge", "masked, windows", "plain"])
def test_staged_graphs_equal_eager(device, method):
    bench = Bench(method, factory.full_target(device=device, dtype=torch.bfloat16), backend="triton")
    others = bench.mixture()
    asking = [replace(everything(bench, n), max_new_tokens=30) for n in range(3)]

    def answers():
        return list(run(bench.scheduler(3), [*others[:3], *map(constrained, asking), *others[3:]]).values())

    with graphs.eager():
        wanted = answers()
    assert answers() == wanted


def test_only_the_masks_that_change_are_sent_to_the_device(device):
    masks, draw = Masks(4, 6, factory.FULL_VOCAB, device, captured=True), np.random.default_rng(0)
    masks.admit([0, 1, 2], [SimpleNamespace(constraint=Rule(), stop_ids=())] * 3)
    if device.type == "cpu":
        masks._staged = masks._staged.clone()  # as on a GPU
    masks._staged[3] = 255  # slot 3 has no constraint, so its rows are never sent
    for _ in range(8):
        paths = [[(b,), *((b, 1 + 3 * i) for i in range(5))][: draw.integers(7)] for b in range(4)]
        masks.begin_round()
        masks.fill(path for own in paths for path in own)
        logits = torch.zeros(4, 6, factory.FULL_VOCAB, device=device)
        masks.apply(logits, None)
        wanted = np.zeros(logits.shape, dtype=bool)
        for b in range(3):
            for row, path in enumerate(paths[b]):
                wanted[b, row] = ~rule(path[1:])
        assert np.array_equal(logits.isneginf().cpu().numpy(), wanted)
