"""The gated delta rule's kernels, against its recurrence in float64, a token at a time."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from poebridge_fast import backends
from poebridge_kernels.layout import TreeLayout, WindowLayout
from poebridge_kernels.outputs import Tree
from poebridge_kernels.recurrence import NORM_EPS, DeltaWeights, Recurrence

TAPS = 4
SMALL, TRUE = (1, 2, 8, 12), (1, 3, 128, 128)  # key heads, value heads, and their sizes
# Relative to the largest value. The state is never rounded, but 16-bit inputs get products of 16 bits.
OUTPUT_TOLERANCE = {torch.float32: 4e-6, torch.float16: 2**-10, torch.bfloat16: 2**-7}
STATE_TOLERANCE = {torch.float32: 4e-6, torch.float16: 2**-14, torch.bfloat16: 2**-14}
slow = pytest.mark.slow


@pytest.fixture
def run(backend, device, bfloat16):
    return backends.choose(backend, device)


class Layer:
    """Random weights and states. Each slot's text so far is `settled` tokens, and then those that wait."""

    def __init__(self, device, settled, waiting, room=40, dtype=torch.float32, shape=SMALL):
        key_heads, self.heads, key, value = shape
        self.channels, self.device, self.dtype = 2 * key_heads * key + self.heads * value, device, dtype
        rates, biases = torch.linspace(-4, 0, self.heads), torch.randn(self.heads)
        tensors = (x.to(device, dtype) for x in (torch.randn(self.channels, TAPS) / 2, rates, biases))
        self.weights = DeltaWeights(*tensors, key_heads, key, value)
        self.texts = [self.inputs(a + b) for a, b in zip(settled, waiting, strict=True)]
        journal = self.inputs(len(settled), room + TAPS).fill_(math.nan)
        for slot, text in enumerate(self.texts):
            for position in range(max(0, settled[slot] - TAPS + 1), len(text)):
                journal[slot, position % (room + TAPS)] = text[position]
        states = torch.randn(len(settled), self.heads, key, value).to(device)
        self.recurrence = Recurrence(states, journal, torch.tensor(settled, device=device))

    def inputs(self, *shape):
        return torch.randn(*shape, self.weights.inputs).to(self.device, self.dtype)

    def extent(self, rows, counts, slots=None):
        lengths = [len(self.texts[slot]) for slot in slots or range(len(counts))]
        return rows, *torch.tensor([[0] * len(counts), lengths, counts], device=self.device), 0

    def tree(self, rows, parents, slots=None):
        """`parents` has a list for each sequence."""
        table = torch.tensor([[*each, *[-1] * (rows - len(each))] for each in parents])
        ends = torch.zeros_like(table)
        for b, own in enumerate(parents):
            for row in range(len(own)):
                ends[b, path_to(row, own)] = row + 1
        tree = Tree(*[None] * len(Tree._fields))._replace(
            parents=table.to(self.device), ends=ends.to(self.device)
        )
        layout = TreeLayout(*self.extent(rows, list(map(len, parents)), slots), tree, rows)
        return layout if slots is None else replace(layout, slots=torch.tensor(slots, device=self.device))

    def __call__(self, run, inputs, layout, settles=False):
        parts = inputs.split([self.channels, self.heads, self.heads], -1)
        return run.delta_rule(*parts, self.weights, self.recurrence, layout, settles)

    def step(self, state, text):
        """The state after the last token of this text, and that token's output."""
        convolution, log_rates, biases = (x.cpu().double() for x in self.weights[:3])
        key_heads, key, value = self.weights[3:]
        seen = F.pad(text[-TAPS:].cpu().double(), (0, 0, TAPS, 0))[-TAPS:]
        mixed = F.silu((seen[:, : self.channels] * convolution.T).sum(0))
        keys, v = mixed[: 2 * key_heads * key].view(2, key_heads, 1, key), mixed[2 * key_heads * key :]
        keys = keys / (keys.square().sum(-1, keepdim=True) + NORM_EPS).sqrt()
        q, k = keys.repeat_interleave(self.heads // key_heads, 1)
        b, a = seen[-1, self.channels :].view(2, -1, 1, 1)
        state = state * torch.exp(-log_rates.exp()[:, None, None] * F.softplus(a + biases[:, None, None]))
        state = state + k.mT @ (b.sigmoid() * (v.view(-1, 1, value) - k @ state))
        return state, (q @ state).flatten() / key**0.5

    def check(self, run, layout, settles=False, inputs=None):
        """The outputs, the states and the journals, those of idle slots too."""
        batch, length = len(layout.query_len), self.recurrence.journal.shape[1]
        inputs = self.inputs(batch, layout.rows) if inputs is None else inputs
        states, journal = self.recurrence.states.cpu().double(), self.recurrence.journal.clone()
        wanted = torch.zeros(batch, layout.rows, self.heads * self.weights.value_size, dtype=torch.float64)
        for b, slot in enumerate(range(batch) if layout.slots is None else layout.slots.tolist()):
            text, count = self.texts[slot], int(layout.query_len[b])
            inputs[b, count:] = math.nan
            for position in range(int(self.recurrence.settled[slot]), len(text)) if count else ():
                states[slot], _ = self.step(states[slot], text[: position + 1])
            parents, after = layout.parents().expand(batch, -1)[b].tolist(), {-1: states[slot]}
            for row in range(count):
                own = torch.cat([text[-TAPS:], inputs[b, path_to(row, parents)[-TAPS:]]])
                after[row], wanted[b, row] = self.step(after[parents[row]], own)
                journal[slot, (len(text) + row) % length] = inputs[b, row]
            if settles and count:
                states[slot] = after[count - 2]
        found = self(run, inputs, layout, settles)
        assert_near(found, wanted, OUTPUT_TOLERANCE[self.dtype])
        assert not found[~layout.is_real].any()
        assert_near(self.recurrence.states, states, STATE_TOLERANCE[self.dtype])
        torch.testing.assert_close(self.recurrence.journal, journal, atol=0, rtol=0, equal_nan=True)


def assert_near(found, wanted, tolerance):
    torch.testing.assert_close(found.cpu().double(), wanted, atol=tolerance * wanted.abs().max(), rtol=0)


def path_to(row, parents):
    path = [row]
    while parents[path[-1]] >= 0:
        path.append(parents[path[-1]])
    return path[::-1]


def random_tree(size, descent=0.7):
    """Each row's parent, in depth-first order."""
    parents = [-1]
    for row in range(1, size):
        parent = row - 1
        while parent > 0 and torch.rand(()) > descent:
            parent = parents[parent]
        parents.append(parent)
    return parents


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)], ids=str)
def test_trees_in_some_slots(run, device, dtype):
    layer = Layer(device, [0, 5, 77, 3], [1, 2, 19, 6], dtype=dtype)
    layer.check(run, layer.tree(37, [random_tree(37), [], random_tree(3)], slots=[2, 1, 0]))


@pytest.mark.parametrize(
    ("rows", "window"), [(1, 1), (12, 4), pytest.param(60, 20, marks=slow), pytest.param(50, 50, marks=slow)]
)
def test_windows(run, device, rows, window):
    layer = Layer(device, [0, 62], [0, 3], room=max(rows, 32))
    layer.check(run, WindowLayout(*layer.extent(rows, [rows, rows]), window))


@pytest.mark.parametrize("counts", [(49, 0), pytest.param((1, 17, 64, 16), marks=slow)], ids=str)
def test_a_prefill_that_is_longer_than_the_journal(run, device, counts):
    layer = Layer(device, [9, 4, 0, 0][: len(counts)], [1, 3, 0, 32][: len(counts)], room=32)
    layer.check(run, WindowLayout(*layer.extent(64, counts), 64), settles=True)


@slow
@pytest.mark.parametrize("descent", [0.3, 0.6, 0.97])
def test_a_large_tree_after_a_full_journal(run, device, descent):
    layer = Layer(device, [11], [300], room=300)
    layer.check(run, layer.tree(300, [random_tree(300, descent)]))


@slow
@pytest.mark.parametrize("dtype", OUTPUT_TOLERANCE, ids=str)
def test_heads_of_the_true_size(run, device, dtype):
    for settles in (False, True):
        layer = Layer(device, [7], [5], dtype=dtype, shape=TRUE)
        layer.check(run, layer.tree(20, [random_tree(20, 1 if settles else 0.7)]), settles)


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_state_that_hardly_decays_does_not_drift_in_a_long_prefill(run, device, dtype):
    layer = Layer(device, [0], [0], dtype=dtype, shape=(1, 1, 16, 16))
    layer.weights.log_rates.fill_(-9)
    layer.check(run, WindowLayout(*layer.extent(2048, [2048]), 2048), settles=True)


@pytest.mark.parametrize("case", ["one token again and again", "a sudden decay"])
def test_inputs_that_invite_cancellation(run, device, case):
    layer = Layer(device, [0], [0], shape=(1, 1, 8, 12))
    inputs = layer.inputs(1, 32)
    if case == "a sudden decay":
        layer.weights.log_rates.fill_(0)
        inputs[0, :, -1] = -4
        inputs[0, [2, 18], -1] = 5000
    else:
        inputs[:] = inputs[0, 0].clone()
        inputs[..., -2:] = torch.tensor([9.0, -9.0])
    layer.check(run, WindowLayout(*layer.extent(32, [32]), 32), inputs=inputs)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (9, math.nan),
        *(pytest.param(column, math.inf, marks=slow) for column in (0, 9, 20, -1)),
        *(pytest.param(column, math.nan, marks=slow) for column in (0, 20, -3, -1)),
    ],
)
def test_a_row_that_is_not_finite_spoils_only_its_descendants(run, device, column, value):
    layer, parents = Layer(device, [4], [0]), [-1, 0, 1, 2, 2, *range(4, 16), 1, 17, 0]
    inputs, layout = layer.inputs(1, 20), layer.tree(20, [parents])
    sound = layer(run, inputs, layout)
    inputs[0, 2, column] = value
    found, others = layer(run, inputs, layout), [0, 1, 17, 18, 19]
    assert found[0, 2].isnan().any() and torch.equal(found[0, others], sound[0, others])
    assert sound.isfinite().all() and layer.recurrence.states.isfinite().all()


def test_a_state_that_takes_in_a_nan_shows_it(run, device):
    layer = Layer(device, [4], [2])
    layer.recurrence.journal[0, 4, -1] = math.nan
    assert layer(run, layer.inputs(1, 1), WindowLayout(*layer.extent(1, [1]), 1)).isnan().any()


def test_a_kept_path_moves_within_the_ring(run, device):
    journal = torch.randn(2, 1, 2, 9, 1, 20, device=device)
    wanted = journal.clone()
    wanted[:, :, 0, [7, 8, 0]] = journal[:, :, 0, [7, 0, 3]]
    prefix_len, lengths = torch.tensor([[25, 4], [3, 0]], device=device)
    run.keep_path(journal, prefix_len, torch.tensor([[0, 2, 5], [0, 1, 3]], device=device), lengths)
    assert torch.equal(journal, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 128, 2048])
def test_at_full_size(device, rows):
    layer, settles = Layer(device, [400], [9], 128, torch.bfloat16, (16, 48, 128, 128)), rows == 2048
    if settles:  # the float64 states of all 48 heads would not fit
        layer = Layer(device, [400], [9], 128, torch.bfloat16, TRUE)
    layout = layer.tree(rows, [random_tree(rows, 1 if settles else 0.6)])
    layer.check(backends.choose("triton", device), layout, settles)
