"""build_tree and walk against the reference: natively on a GPU, in the interpreter, and in PyTorch."""

import math

import pytest
import torch

from poebridge_fast import backends, ops, reference
from poebridge_fast.reference import Truncation
from poebridge_fast.selfcheck.tolerance import Disagreement
from poebridge_fast.selfcheck.tree import check_tree, check_walk, nodes_of
from poebridge_kernels.outputs import Expanded

from .test_ops import LADDER, TRUNCATIONS


def drafter(device, batch=1, positions=3, vocab=300, width=None, dtype=torch.float32, spread=6.0):
    """The padding is NaN, so reading it shows."""
    d = torch.randn(batch, positions, width or vocab) * spread
    d[..., vocab:] = math.nan
    return d.to(device, dtype)[..., :vocab]


def target(d, tree, noise=0.5):
    """It mostly agrees with the drafter. Rows that no node has are NaN."""
    batch, positions, vocab = d.shape
    rows = d[torch.arange(batch)[:, None], tree.depths.clamp(max=positions - 1)].float()
    a = d.new_full((*tree.depths.shape, vocab + -vocab % 32), math.nan)[..., :vocab]
    a.copy_(rows + noise * torch.randn(rows.shape).to(rows))
    a[tree.ends == 0] = math.nan
    return a


def test_a_tree_worked_out_on_paper(backend, device):
    q = torch.tensor([[[0.1, 0.6, 0.3], [0.7, 0.1, 0.2], [0.1, 0.1, 0.8]]], device=device)
    # 1: 0.6   1 0: 0.42   1 0 2: 0.336   2: 0.3   2 0: 0.21   and next 2 0 2: 0.168
    nodes = [(), (1,), (1, 0), (1, 0, 2), (2,), (2, 0)]
    assert reference.build_tree(q[0].log().cpu(), 6) == nodes
    tree = ops.build_tree(q.log() + 5, 6, backend=backend)
    assert nodes_of(tree, 0) == nodes
    assert (tree.parents.tolist(), tree.ends.tolist()) == ([[-1, 0, 1, 2, 0, 4]], [[6, 4, 4, 4, 6, 6]])


@pytest.mark.parametrize("size", [1, 2, 7, 70])
@pytest.mark.parametrize("spread", [1.0, 8.0], ids=["wide", "deep"])
def test_trees_match_the_reference(backend, device, size, spread):
    tree = check_tree(drafter(device, 2, 4, 1100, 1120, spread=spread), size, backend=backend)
    assert tree.sizes.tolist() == [size] * 2


def test_the_largest_tree(backend, device):
    in_interpreter = backend == "triton" and device.type == "cpu"
    size = 260 if in_interpreter else 1024
    d = drafter(device, positions=2 if in_interpreter else 9, vocab=1500, spread=4.0)
    tree = check_tree(d, size, backend=backend)
    if not in_interpreter:
        check_walk(d, target(d, tree), tree, LADDER, w=0.3, truncation=TRUNCATIONS["top_p"], backend=backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_equal_logits_go_to_the_lowest_ids(backend, device, dtype):
    d = torch.zeros(2, 1, 9000, device=device, dtype=dtype)
    d[0, 0, ::2], d[0, 0, [8000, 70]], d[1, 0, :8997] = -0.0, 1, -1
    tree = check_tree(d, 6, backend=backend)
    assert tree.tokens[:, 1:].tolist() == [[70, 8000, 0, 1, 2], [8997, 8998, 8999, 0, 1]]
    check_tree(drafter(device, vocab=700, dtype=dtype, spread=1.0).round(), 40, backend=backend)


def test_limits_stop_ids_and_impossible_tokens_leave_rows_unused(backend, device):
    d = drafter(device, batch=5, positions=2, vocab=4)
    d[4, :, :2] = -math.inf
    tree = check_tree(d, 20, limits=[0, 1, 2, 99, 3], stop_ids=[3], backend=backend)
    assert tree.sizes.tolist() == [0, 1, 1 + 3, 1 + 3 + 9, 1 + 1 + 1]
    walk = check_walk(d, target(d, tree), tree, LADDER[:1], w=0.3, stop_ids=[3], backend=backend)
    assert walk.lengths[:2, 0].tolist() == [0, 1]


def test_one_child_a_node_gives_the_best_path(backend, device):
    d = drafter(device, positions=5, spread=1.0)
    tree = check_tree(d, 9, max_children=1, backend=backend)
    assert tree.tokens[0].tolist() == [-1, *d[0].argmax(-1).tolist(), -1, -1, -1]


@pytest.mark.parametrize("truncation", TRUNCATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_walks_match_the_reference(backend, device, truncation, dtype):
    d = drafter(device, 2, 2, 1100, 1120, dtype, spread=9.0)
    tree = ops.build_tree(d, 5, backend="torch")
    a = target(d, tree)
    a[0, 1] *= -1  # the models disagree here, so a walk leaves the tree early
    walk = check_walk(d, a, tree, LADDER, w=0.3, truncation=TRUNCATIONS[truncation], backend=backend)
    assert walk.lengths.min() < walk.lengths.max() == 3  # one of them draws past the drafter's last row


@pytest.mark.parametrize(
    "truncation", [Truncation(), Truncation(top_p=0.95), Truncation(top_k=50)], ids=["none", "top_p", "top_k"]
)
def test_the_papers_vocabulary(backend, device, truncation):
    candidates, positions, size = (4, 33, 128) if device.type == "cuda" else (1, 1, 2)
    d = drafter(device, 1, positions, 151_667, 152_064, torch.bfloat16)
    d[:, 0, -1] = 50  # the last real token must be within reach
    tree = check_tree(d, size, backend=backend)
    ladder = [0.7, 0.533, 0.367, 0.2][:candidates]
    walk = check_walk(d, target(d, tree), tree, ladder, w=0.3, truncation=truncation, backend=backend)
    assert (walk.tokens[..., 0] == 151_666).all() and (walk.paths[..., 1] == 1).all()


@pytest.mark.parametrize(
    ("ladder", "temperature", "w"),
    [
        ([0.0], 0.0, 0),
        ([0.0], 0.0, 0.5),
        ([0.7], 0.7, 0),
        ([0.7, 2.0], 0.7, 0),
        ([0.7], 1.5, 0),
        ([1.0], 1.0, 1),
    ],
    ids=str,
)
def test_greedy_exact_and_drafter_only_walks(backend, device, ladder, temperature, w):
    d = drafter(device, vocab=140).round()
    tree = ops.build_tree(d, 6, backend="torch")
    check_walk(d, target(d, tree).round(), tree, ladder, temperature=temperature, w=w, backend=backend)


def test_the_targets_bans_hold_and_an_empty_bridge_is_the_target(backend, device):
    d = drafter(device, positions=1, vocab=2500)
    d[..., 1250:] = -math.inf
    tree = check_tree(d, 2, backend=backend)
    a = drafter(device, positions=2, vocab=2500)
    a[..., :1250] = -math.inf
    for w in (0.3, 1):
        walk = check_walk(d, a, tree, LADDER, w=w, truncation=TRUNCATIONS["all"], backend=backend)
        assert (walk.tokens[..., 0] >= 1250).all()


def test_stop_ids_and_the_last_uniform_end_a_chunk_inside_the_tree(backend, device):
    d = torch.eye(40, device=device)[None, :35] * 50
    for size, arguments, length in ((36, {}, 36), (5, {"stop_ids": [1]}, 2), (5, {"steps": 3}, 3)):
        tree = ops.build_tree(d, size, backend="torch")
        walk = check_walk(d, target(d, tree), tree, [1.0], w=0.3, backend=backend, **arguments)
        assert walk.lengths.item() == length


@pytest.mark.parametrize("model", ["drafter", "target"])
@pytest.mark.parametrize("fault", ["nan", "inf", "empty"])
@pytest.mark.parametrize(
    "settings", [{"mixture_weight": 0}, {"top_p": 0.9, "mixture_weight": 1}], ids=["exact", "cut"]
)
def test_broken_rows_count_only_on_a_walk(backend, device, model, fault, settings):
    d = torch.eye(200, device=device)[None, :2].repeat(2, 1, 1) * 50
    a = d.clone()
    a[1, 0, 0] = -math.inf  # sequence 1 leaves the tree before the broken row
    row = (d if model == "drafter" else a)[:, 1]
    if fault == "empty":
        row.fill_(-math.inf)
    else:
        row[..., 150] = float(fault)
    tree = ops.build_tree(d, 2, backend=backend)
    sampling, u = ops.Sampling([1.0], device=device, **settings), torch.full((2, 1, 3), 0.5, device=device)
    walk = ops.walk(d, a, tree, u, sampling, backend=backend)
    assert walk.broken.tolist() == [[1 if model == "drafter" else 2], [0]]
    assert walk.tokens[0].tolist() == [[0, -1, -1]] and walk.log_weights[0].isnan()


@pytest.mark.gpu
def test_offsets_past_int32(device):
    rows = torch.empty(15_000, 152_064, dtype=torch.bfloat16, device=device)
    d = rows.view(3, 5000, -1)[:, -2:, :151_667].copy_(drafter(device, 3, 2, 151_667, dtype=torch.bfloat16))
    tree = check_tree(d, 4, backend="triton")
    a = rows.view(3, 5000, -1)[:, 1000:4001:1000, :151_667].copy_(target(d, tree))
    check_walk(d, a, tree, LADDER, w=0.3, backend="triton")


def test_the_comparison_notices_a_small_error(monkeypatch):
    d = drafter("cpu", spread=2.0)
    tree = check_tree(d, 30, backend="torch")
    for planted, check in (
        ("build_tree", lambda: check_tree(d, 30, backend="torch")),
        ("bridge", lambda: check_walk(d, target(d, tree), tree, LADDER, w=0.3, backend="torch")),
    ):
        true = getattr(reference, planted)
        factor = 2 if planted == "build_tree" else 1.02
        monkeypatch.setattr(
            reference, planted, lambda x, *rest, f=true, c=factor, **more: f(x * c, *rest, **more)
        )
        with pytest.raises(Disagreement):
            check()


def test_the_references_walk_gives_the_ops_chunk():
    d, u = drafter("cpu", positions=4), torch.rand(1, 1, 5, dtype=torch.float64)
    tree = ops.build_tree(d, 12)
    a = target(d, tree)
    walk = ops.walk(d, a, tree, u, ops.Sampling([0.8], temperature=0.5, mixture_weight=0.25))
    chunk = reference.walk(nodes_of(tree, 0), d[0], a[0], u[0, 0].tolist(), w=0.25, t=0.8, temperature=0.5)
    assert chunk.tokens == walk.tokens[0, 0, : walk.lengths].tolist() and len(chunk.tokens) > 1
    assert chunk.log_weight == pytest.approx(walk.log_weights.item(), abs=1e-4)


def test_bad_arguments_are_named():
    d = drafter("cpu")
    tree, sampling, u = ops.build_tree(d, 4), ops.Sampling(LADDER), torch.rand(1, 2, 4)
    a = target(d, tree)
    for name, call in [
        ("tree_size", lambda: ops.build_tree(d, 0)),
        ("tree_size", lambda: ops.build_tree(d, 1025)),
        ("tree_size", lambda: ops.build_tree(d, 4.0)),
        ("max_children", lambda: ops.build_tree(d, 4, max_children=0)),
        ("draft_logits", lambda: ops.build_tree(d[0], 4)),
        ("limits", lambda: ops.build_tree(d, 4, limits=torch.tensor([1, 2]))),
        ("stops", lambda: ops.build_tree(d, 4, stops=torch.tensor([3]))),
        ("tree must", lambda: ops.walk(d, a, tuple(tree), u, sampling)),
        ("tree.broken", lambda: ops.walk(d[:, :2], a, tree, u, sampling)),
        ("target_logits", lambda: ops.walk(d, a[:, :3], tree, u, sampling)),
        ("uniforms", lambda: ops.walk(d, a, tree, u[:, :1], sampling)),
        ("uniforms", lambda: ops.walk(d, a, tree, torch.rand(1, 2, 1025), sampling)),
    ]:
        with pytest.raises((TypeError, ValueError), match=name):
            call()


@pytest.mark.parametrize("truncation", ["none", "all"])
def test_the_drafter_drops_out_at_nodes_that_want_a_token_that_it_lacks(backend, device, truncation):
    d = drafter(device, batch=2)
    d[..., 7], d[..., 0] = -math.inf, 40
    tree = ops.build_tree(d, 6, backend=backend)
    a = target(d, tree)
    a[..., 7] = 0
    a[0, 1, 7], a[1, 0, 7], a[1, 2, 7] = 60, a[1, 0, 0] - 2.4, 60
    walk = check_walk(
        d, a, tree, LADDER, w=0.3, truncation=TRUNCATIONS[truncation], lacking=[7], backend=backend
    )
    assert walk.tokens.tolist() == [[[0, 7, -1, -1]] * 2, [[0, 0, 7, -1]] * 2]


@pytest.mark.kernels
def test_trees_with_a_row_for_each_node_and_their_walks_equal_pytorchs(device):
    """As a causal drafter grows them. The distribution tests hold PyTorch's to the oracle."""
    ours, theirs = (backends.choose(name, device) for name in ("triton", "torch"))
    limits, stops = (
        torch.tensor([4, 0, 2], device=device),
        torch.zeros(3, 40, dtype=torch.bool, device=device),
    )
    nodes, stops[:, 3] = Expanded._make(limits.new_full((2, 3, 1), -1)), True
    table = drafter(device, 3, 40, 40, spread=4.0)  # a node's row goes by its token
    for size in (3, 6, 10):
        d = table.take_along_dim(nodes.tokens.clamp(min=0)[..., None], 1)
        tree, wanted = (each.build_tree(d, size, size - 1, limits, stops, nodes) for each in (ours, theirs))
        assert all(map(torch.equal, tree, wanted))
        nodes = Expanded(tree.tokens, tree.parents)
    assert (tree.draft_rows[0] == 6).any() and (tree.draft_rows[0] != tree.depths[0]).sum() > 3

    a = d.take_along_dim(tree.draft_rows.clamp(max=5)[..., None], 1) + torch.randn(3, 10, 40).to(device)
    u, params = (
        torch.rand(3, 3, 4).to(device),
        ops.Sampling([0.3, 0.6, 1.0], device=device)._params_for(3, 40),
    )
    walk, wanted = (each.walk(d, a, tree, u, stops, params) for each in (ours, theirs))
    torch.testing.assert_close(walk, wanted, atol=1e-4, rtol=1e-4)
    assert walk.lengths.max() > 2
