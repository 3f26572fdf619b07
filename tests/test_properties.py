"""Drawn cases, the same on every run: greedy decoding against generate(), the ops against the reference."""

import functools
import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from poebridge_fast.reference import Truncation
from poebridge_fast.selfcheck.tree import check_tree, check_walk
from poebridge_fast.selfcheck.windows import check_round

from .drafters import tiny_block, tiny_causal
from .factory import assert_same_as_generate, padded, scripted_drafter, tiny_drafter, tiny_target

VOCAB = 12
TOKEN = st.integers(0, VOCAB - 1)


def examples(n):
    return settings(
        max_examples=n,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@functools.cache
def pair_on(device, family):
    return tiny_target(VOCAB, family).to(device), tiny_drafter(VOCAB, context=16).to(device)


@st.composite
def calls(draw, rows, longest, budgets, tree_sizes):
    """The arguments of generate(), and those of the bridge."""
    prompts = draw(st.lists(st.lists(TOKEN, min_size=1, max_size=longest), min_size=1, max_size=rows))
    arguments = draw(
        st.fixed_dictionaries(
            {
                "max_new_tokens": budgets,
                "eos_token_id": st.none() | TOKEN | st.lists(TOKEN, min_size=1, max_size=3),
            },
            optional={
                "pad_token_id": TOKEN,
                "repetition_penalty": st.sampled_from([0.7, 1.3, 4.0]),
                "min_new_tokens": st.integers(0, 6),
                "suppress_tokens": st.lists(TOKEN, max_size=3),
            },
        )
    )
    arguments |= draw(
        st.just({})
        | st.fixed_dictionaries({"no_repeat_ngram_size": st.just(3)})
        | st.fixed_dictionaries(
            {"bad_words_ids": st.lists(st.lists(TOKEN, min_size=2, max_size=2), min_size=1, max_size=3)}
        )
        | TOKEN.map(lambda x: {"stopping_criteria": [lambda ids, scores: ids[:, -1] == x]})
    )
    # Versions of transformers differ on whether padding is penalised; a pad in every prompt hides that.
    pad = draw(TOKEN)
    prompts = [[pad, *prompt[1:]] for prompt in prompts] if "repetition_penalty" in arguments else prompts
    tree_size = draw(tree_sizes)
    options = {
        "tree_size": tree_size,
        "verify_window_size": draw(st.integers(1, 6) | (st.nothing() if tree_size else st.just("auto"))),
        "max_lookahead": draw(st.integers(1, 9)),
    }
    return padded(prompts, pad) | arguments, options


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
@pytest.mark.parametrize(
    "tree_sizes", [st.just(0), st.integers(1, 12) | st.integers(13, 300)], ids=["windows", "trees"]
)
def test_greedy_at_weight_zero_equals_generate(tree_sizes):
    @examples(80)
    @given(
        calls(3, 12, st.integers(1, 16), tree_sizes),
        st.sampled_from(["qwen2", "gpt2"]),
        st.none() | st.sets(st.integers(0, 30), max_size=3),
    )
    def check(call, family, mistakes):
        (arguments, options), (target, draft) = call, pair_on("cpu", family)
        if mistakes is not None:  # a drafter that is right about the first sequence, but for these positions
            text = target.generate(**arguments)[0, int(arguments["attention_mask"][0].argmax()) :].tolist()
            draft = scripted_drafter([(x + (i in mistakes)) % VOCAB for i, x in enumerate(text + [0] * 30)])
        assert_same_as_generate(target, draft, options, **arguments)

    check()


@functools.cache
def small_pair(device, family, kind):
    """A causal drafter with the target's seed is the target itself, and so is always right."""
    target = tiny_target(VOCAB, family, num_hidden_layers=2)
    if kind == "block":
        return target.to(device), tiny_block(target).to(device)
    own_family, seed = (family, 0) if kind == "twin" else (kind, 1)
    return target.to(device), tiny_causal(VOCAB, own_family, seed, num_hidden_layers=2).to(device)


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints", "ignore:.*swapped", "ignore:.*best path")
@pytest.mark.parametrize("kind", ["block", "twin", "llama", "gptj"])
def test_greedy_with_a_small_drafter_equals_generate(kind):
    tree_sizes = st.integers(0 if kind == "block" else 1, 12) | st.integers(13, 100)

    @examples(30)
    @given(calls(3, 12, st.integers(1, 16), tree_sizes), st.sampled_from(["qwen2", "gpt2"]))
    def check(call, family):
        assert_same_as_generate(*small_pair("cpu", family, kind), call[1], **call[0])

    check()


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
@pytest.mark.parametrize("tree_sizes", [st.just(0), st.integers(8, 14)], ids=["windows", "trees"])
def test_greedy_at_weight_zero_equals_generate_on_triton(device, tree_sizes):
    on_gpu = device.type == "cuda"

    @examples(10 if on_gpu else 3)
    @given(calls(2, 5, st.integers(2, 16 if on_gpu else 2), tree_sizes))
    def check(call):
        arguments = {name: x.to(device) if torch.is_tensor(x) else x for name, x in call[0].items()}
        assert_same_as_generate(*pair_on(device, "qwen2"), call[1] | {"backend": "triton"}, **arguments)

    check()


@st.composite
def logits(draw, shape, dtype, near=0):
    """On the CPU. At least one entry of each row is finite."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    x = near + torch.randn(shape, generator=generator) * draw(st.sampled_from([0, 0.3, 3, 100, 1e4]))
    x = (x.round() if draw(st.booleans()) else x) + draw(st.sampled_from([0, 0, -1000]))
    x = x.clamp(-6e4, 6e4).to(dtype)
    chance = torch.rand(shape, generator=generator)
    banned = (chance < draw(st.sampled_from([0, 0, 0.5, 0.99]))) & (chance < chance.amax(-1, keepdim=True))
    return x.masked_fill(banned, draw(st.sampled_from([-math.inf, torch.finfo(dtype).min])))


def laid_out(x, layout, device):
    """The same values, with other strides and with NaN around them."""
    offset, step, extra, transposed = layout
    x = x.transpose(0, -2) if transposed else x
    room = torch.full(
        (*x.shape[:-1], offset + step * x.shape[-1] + extra), math.nan, dtype=x.dtype, device=device
    )
    view = room[..., offset : offset + step * x.shape[-1] : step].copy_(x)
    return view.transpose(0, -2) if transposed else view


LAYOUT = st.tuples(st.integers(0, 3), st.sampled_from([1, 1, 2]), st.integers(0, 17), st.booleans())
DTYPE = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
TRUNCATIONS = st.builds(
    Truncation,
    st.sampled_from([0, 1, 2, 50, 5000]),
    st.sampled_from([1.0, 0.95, 0.5, 0.0]),
    st.sampled_from([0.0, 0.0, 0.1, 1.0]),
)


def test_the_ops_agree_with_the_reference(backend, device):
    @examples(120 if backend == "torch" else 10)
    @given(st.data())
    def check(data):
        draw = data.draw
        batch, window = draw(st.integers(1, 2)), draw(st.integers(1, 3))
        vocab = draw(st.integers(1, 70) | st.sampled_from([127, 129, 1023, 1025, 2500]))
        ladder = draw(
            st.just([0.0]) | st.lists(st.sampled_from([0.05, 0.2, 1.0, 7.0]), min_size=1, max_size=3)
        )
        d = draw(logits((batch, window, vocab), draw(DTYPE)))
        near = d[:, None].float().clamp(min=-1e4) if draw(st.booleans()) else 0
        a = draw(logits((batch, len(ladder), window, vocab), draw(DTYPE), near))
        check_round(
            laid_out(d, draw(LAYOUT), device), laid_out(a, draw(LAYOUT), device), ladder,
            w=draw(st.sampled_from([0.3, 0, 0.9, 1])), backend=backend, truncation=draw(TRUNCATIONS),
            limits=draw(st.none() | st.lists(st.integers(0, 4), min_size=batch, max_size=batch)),
            stop_ids=draw(st.lists(st.integers(0, vocab - 1), max_size=2)), seed=draw(st.integers(0, 99)),
        )  # fmt: skip

    check()


def test_the_tree_ops_agree_with_the_reference(backend, device):
    @examples(120 if backend == "torch" else 12)
    @given(st.data())
    def check(data):
        draw = data.draw
        batch, positions = draw(st.integers(1, 2)), draw(st.integers(1, 3))
        size = draw(st.integers(1, 40 if backend == "torch" or device.type == "cuda" else 6))
        vocab = draw(st.integers(1, 70) | st.sampled_from([127, 129, 1023, 1025, 2500]))
        ladder = draw(
            st.just([0.0]) | st.lists(st.sampled_from([0.05, 0.2, 1.0, 7.0]), min_size=1, max_size=3)
        )
        stop_ids = draw(st.lists(st.integers(0, vocab - 1), max_size=2))
        d = draw(logits((batch, positions, vocab), draw(DTYPE)))
        there = laid_out(d, draw(LAYOUT), device)
        tree = check_tree(
            there,
            size,
            backend=backend,
            limits=draw(st.none() | st.lists(st.integers(0, 5), min_size=batch, max_size=batch)),
            stop_ids=stop_ids,
            max_children=draw(st.none() | st.integers(1, 3)),
        )
        rows = d[torch.arange(batch)[:, None], tree.depths.cpu().clamp(max=positions - 1)]
        near = rows.float().clamp(min=-1e4) if draw(st.booleans()) else 0
        a = laid_out(draw(logits((batch, size, vocab), draw(DTYPE), near)), draw(LAYOUT), device)
        settings = {
            "w": draw(st.sampled_from([0.3, 0, 0.9, 1])),
            "truncation": draw(TRUNCATIONS),
            "seed": draw(st.integers(0, 99)),
        }
        check_walk(there, a, tree, ladder, backend=backend, stop_ids=stop_ids, **settings)

    check()
