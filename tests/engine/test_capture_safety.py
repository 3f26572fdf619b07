"""Without a GPU: every step that would be captured does the same work, whatever the loop's state."""

import itertools
from collections import defaultdict

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from poebridge_fast.engine.diffusion import DiffusionMethod
from poebridge_fast.engine.plain import PlainMethod
from poebridge_fast.engine.tree import TreeMethod
from poebridge_fast.engine.windows import WindowsMethod
from poebridge_fast.models.weights import packing
from poebridge_fast.models.weights.formats import QUANTIZED
from poebridge_fast.models.weights.quantized import quantize

from .. import drafters, engines, factory

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(torch.cuda.is_available(), reason="real capture is tested"),
]

HOST_METHODS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "tensor",
    "as_tensor",
    "new_tensor",
}
HOST_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "lift_fresh", "equal"}


class Recording(TorchDispatchMode):
    """Operators and kernel launches, with their scalars. A buffer made outside the step is its address."""

    current = None

    def __init__(self):
        super().__init__()
        self.events, self.inside_kernel, self._made = [], False, {}

    def describe(self, x):
        if not isinstance(x, torch.Tensor):
            return repr(x)
        address = x.untyped_storage().data_ptr()
        place = self._made[address][0] if address in self._made else address
        return repr((place, x.storage_offset(), x.shape, x.stride(), x.dtype))

    def note(self, name, *arguments):
        self.events.append((name, tree_map(self.describe, arguments)))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not self.inside_kernel and operator.namespace != "profiler":
            name = operator.overloadpacket.__name__
            assert name not in HOST_OPERATORS, f"{name} needs the host"
            if name.startswith("index") and isinstance(args[1], list):
                assert all(i is None or i.dtype != torch.bool for i in args[1]), (
                    "a boolean index needs the host"
                )
            self.note(name, args, kwargs)
            inputs = {
                x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)
            }
            for x in tree_leaves(result):
                if torch.is_tensor(x) and (address := x.untyped_storage().data_ptr()) not in inputs:
                    self._made.setdefault(
                        address, (f"temporary {len(self._made)}", x)
                    )  # held, so never reused
        return result


class NoHostMethods(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert Recording.current.inside_kernel or function.__name__ not in HOST_METHODS, (
            f"{function.__name__} needs the host"
        )
        return function(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def recorded_launches(monkeypatch):
    """Triton's interpreter reports each launch to the current recording."""
    from triton.runtime.interpreter import InterpretedFunction

    launch = InterpretedFunction.run

    def recorded_launch(kernel, *args, **kwargs):
        if Recording.current is None:
            return launch(kernel, *args, **kwargs)
        Recording.current.note(kernel.__name__, args, kwargs)
        Recording.current.inside_kernel = True
        launch(kernel, *args, **kwargs)
        Recording.current.inside_kernel = False

    monkeypatch.setattr(InterpretedFunction, "run", recorded_launch)


class RecordingGraphs:
    """A graph runner that keeps, for each key, the recordings of its runs."""

    def __init__(self):
        self.runs = defaultdict(list)

    def run(self, step, key, capturable):
        assert capturable
        try:
            with Recording() as Recording.current, NoHostMethods():
                result = step(key)
            self.runs[key].append(Recording.current.events)
        finally:
            Recording.current = None
        return result


def assert_replayable(kind, draft, keys, backend=None, model=None, **arguments):
    """Run two requests that differ in all that a graph must not hold. Return the kernels of a round.

    An argument that is a tuple has a value for each request.
    """
    model, graphs, engine = model or factory.full_target(layers=1), RecordingGraphs(), None
    for n, lengths in enumerate([(3, 1), (2, 6)]):
        own = {"seed": n, "temperature": 0.5 + n, "max_new_tokens": 2 + n, "eos_token_id": [[5], [6, 7]][n]}
        own |= {name: value[n] if isinstance(value, tuple) else value for name, value in arguments.items()}
        request = engines.request_for(
            model, **factory.random_prompts(*lengths), draft=draft, do_sample=True, backend="triton", **own
        )
        engine = engine or engines.engine_for(
            model, draft, request, kind, backend=backend, graphs=lambda *_: graphs
        )
        engines.new_tokens(engine, request)
    assert [type(key).__name__ for key in graphs.runs] == keys, (
        "a change of state or settings made a new graph"
    )
    for key, runs in graphs.runs.items():
        assert len(runs) > 1 and all(run == runs[0] for run in runs), f"{key} depends on the loop's state"
    return {name for name, _ in runs[0]}


BRIDGE = {"n_parallel_samples": 2, "verify_window_size": 2, "max_lookahead": 3, "mixture_weight": (0.3, 0.9)}
HOST_VALUES = itertools.count()
DRAFTER = ["DraftPlan"]  # a masked one's pass is a graph of its own
EVERYTHING = {
    "top_k": (5, 0),
    "top_p": (1.0, 0.8),
    "repetition_penalty": (1.1, 1.5),
    "min_new_tokens": (1, 2),
    "suppress_tokens": ([1], [2, 3]),
    "attention": "sdpa",
    "output_scores": True,
    "return_dict_in_generate": True,
}


@pytest.mark.parametrize(
    "arguments",
    [{"top_k": 0, "kv_window": 1}, EVERYTHING | {"selection": "logit_gap"}],
    ids=["plain", "everything"],
)
def test_window_steps(arguments):
    draft = factory.full_drafter("qwen3", layers=1)
    draft.model.config.eos_token_id = 9
    kernels = assert_replayable(WindowsMethod, draft, [*DRAFTER, "WindowsKey"], **BRIDGE, **arguments)
    assert {"bridge_sweep_kernel", "commit_kernel", "keep_path_kernel"} <= kernels


@pytest.mark.parametrize(
    "arguments",
    [{"top_k": 0, "kv_window": 1, "n_parallel_samples": 1}, EVERYTHING],
    ids=["plain", "everything"],
)
def test_tree_steps(arguments):
    draft = factory.full_drafter("qwen3", layers=1)
    kernels = assert_replayable(TreeMethod, draft, [*DRAFTER, "TreeKey"], tree_size=4, **BRIDGE | arguments)
    assert {"build_tree_kernel", "walk_sweep_kernel", "commit_kernel", "keep_path_kernel"} <= kernels


@pytest.mark.parametrize(("kind", "tree_size"), [(WindowsMethod, 0), (TreeMethod, 3)])
def test_steps_with_a_drafter_that_lacks_tokens(kind, tree_size):
    draft, key = factory.tiny_drafter(30), "TreeKey" if tree_size else "WindowsKey"
    assert "amax" in assert_replayable(kind, draft, [*DRAFTER, key], tree_size=tree_size, top_k=0, **BRIDGE)


@pytest.mark.parametrize(("kind", "tree_size"), [(WindowsMethod, 0), (TreeMethod, 3)])
def test_a_round_with_a_block_drafter_is_one_graph(kind, tree_size):
    draft = drafters.tiny_block(factory.full_target(layers=1), block_size=2, num_hidden_layers=1)
    keys = ["TreeKey" if tree_size else "WindowsKey"]
    assert "commit_kernel" in assert_replayable(kind, draft, keys, tree_size=tree_size, top_k=0, **BRIDGE)


def quantised_block_pair(how):
    model = factory.full_target(layers=1)
    draft = drafters.tiny_block(model, block_size=2, num_hidden_layers=1, intermediate_size=32)
    for each in (model, draft.model):
        quantize(each, QUANTIZED[how], each.device)
        packing.pack(each)
    return model, draft


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "wanted"),
    [
        ("fp8", {"_scaled_mm", "quantize_kernel", "swiglu_fp8_kernel"}),
        ("int4", {"matmul_packed_kernel", "embed_packed_kernel"}),
    ],
)
def test_a_round_with_a_quantised_target_and_block_drafter_is_one_graph(how, wanted):
    model, draft = quantised_block_pair(how)
    assert wanted <= assert_replayable(TreeMethod, draft, ["TreeKey"], model=model, tree_size=3, top_k=0)


def test_a_round_with_a_causal_drafter_is_one_graph():
    draft, options = drafters.tiny_causal(30), BRIDGE | {"n_parallel_samples": 1, "tree_size": 3, "top_k": 0}
    assert "build_tree_kernel" in assert_replayable(TreeMethod, draft, ["TreeKey"], **options)


def test_a_round_with_the_lookup_alone_is_one_graph():
    options = {"mixture_weight": 0, "tree_size": 3, "prompt_lookup_num_tokens": 2, "top_k": 0}
    assert {"match_kernel", "recycle_kernel"} <= assert_replayable(TreeMethod, None, ["TreeKey"], **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", drafters.CONDITIONED)
def test_a_round_with_a_trained_drafter_that_follows_the_parent_is_one_graph(kind):
    draft = drafters.full(kind, factory.full_target(layers=1))
    options = BRIDGE | {"n_parallel_samples": 1, "tree_size": 3, "top_k": 0}
    assert "build_tree_kernel" in assert_replayable(TreeMethod, draft, ["TreeKey"], **options)


@pytest.mark.parametrize(
    ("family", "attention"), [("gemma3_text", "auto"), pytest.param("phi3", "sdpa", marks=pytest.mark.slow)]
)
def test_a_tree_over_sliding_layers(family, attention):
    model, options = (
        factory.full_target(family, layers=1),
        {"tree_size": 2, "attention": attention, "top_k": 0},
    )
    draft = drafters.tiny_block(model, block_size=2, num_hidden_layers=1)
    assert "rotary_kernel" in assert_replayable(TreeMethod, draft, ["TreeKey"], model=model, **options)


def test_plain_step():
    assert "keep_path_kernel" not in assert_replayable(PlainMethod, None, ["PlainKey"], mixture_weight=0)


def test_diffusion_steps():
    arguments = {"mixture_weight": 0, "verify_window_size": 2, "max_lookahead": 2}
    assert_replayable(
        DiffusionMethod, factory.full_drafter(layers=1), [*DRAFTER, "DiffusionKey"], **arguments
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda seed: int(seed[0]), "needs the host"),
        (lambda seed: seed[seed > 0], "needs the host"),
        (lambda seed: seed.fill_(next(HOST_VALUES)), "depends on the loop's state"),
    ],
    ids=["host read", "boolean index", "frozen seed"],
)
def test_planted_faults_are_caught(fault, message):
    def uniforms(true, seed, *rest):
        fault(seed)
        return true(seed, *rest)

    backend = engines.backend_with("triton", "cpu", uniforms=uniforms)
    settings = {**BRIDGE, "n_parallel_samples": 1, "verify_window_size": 1, "top_k": 0}
    with pytest.raises(AssertionError, match=message):
        assert_replayable(
            WindowsMethod, factory.full_drafter(layers=1), [*DRAFTER, "WindowsKey"], backend, **settings
        )


class KeysOnly(set):
    """A graph runner that notes keys and runs nothing."""

    def run(self, step, key, capturable):
        self.add(key)
        return None


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("masked", {}),
        ("masked", {"kv_window": 4, "verify_window_size": "auto"}),
        ("masked", {"tree_size": 200}),
        ("block", {}),
        ("causal", {}),
    ],
    ids=str,
)
@torch.no_grad()
def test_warm_up_meets_the_keys_that_later_calls_ask_for(monkeypatch, kind, options):
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    keys, model = KeysOnly(), factory.full_target(layers=1)
    draft = drafters.full(kind, model)
    arguments = {"draft": draft, "backend": "triton", "max_lookahead": 24, "max_new_tokens": 90, **options}
    requests = [
        engines.request_for(model, **factory.random_prompts(n), **arguments) for n in (600, 1, 17, 300, 499)
    ]
    engine = engines.engine_for(model, draft, requests[0], graphs=lambda *_: keys)
    engine.warm_up(requests[0].sequences)
    warmed = set(keys)
    for request in requests:
        engines.begin(engine, request)
        engine.launch()
    assert keys == warmed


@torch.no_grad()
def test_warm_up_covers_a_batch_whose_longest_text_has_used_up_its_budget(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    keys, model, draft = KeysOnly(), factory.full_target(layers=1), factory.full_drafter(layers=1)
    arguments = {"backend": "triton", "tree_size": 48, "max_new_tokens": 90}
    request = engines.request_for(model, **factory.random_prompts(375, 3), **arguments)
    engine = engines.engine_for(model, draft, request, graphs=lambda *_: keys)
    engine.warm_up(request.sequences)
    assert {key.score.max_kv_len for key in keys if hasattr(key, "score")} == {
        512,
        1024,
    }  # 375 + 90 + 48 > 512


@torch.no_grad()
def test_warm_up_meets_the_matmul_tiles_of_a_slot_that_is_filled_alone(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    def note(kernel, *arguments, **options):
        if kernel.__name__ == "matmul_packed_kernel":
            variants.add((options["ROWS"], options["BITS"], arguments[2] is None))

    variants, (model, draft) = set(), quantised_block_pair("int4")
    arguments = {"draft": draft, "backend": "triton", "max_new_tokens": 9, "reuse_prefix": False}
    request = engines.request_for(model, **factory.random_prompts(40, 9, 9, 9), **arguments)
    monkeypatch.setattr(InterpretedFunction, "run", note)
    engine = engines.engine_for(model, draft, request, graphs=lambda *_: KeysOnly())
    engine.warm_up(request.sequences)
    warmed = set(variants)
    engine.admit(request.sequences[1])
    engine.prefill()
    assert variants == warmed and (32, 4, False) in warmed
