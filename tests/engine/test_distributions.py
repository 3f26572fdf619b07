"""The first three promises, as chi-square tests of whole sequences against enumerated distributions.

Every test runs twice: as the code is, where it must pass, and with a planted bias, where it must fail.
"""

import copy
from dataclasses import asdict, replace

import pytest
import torch

from poebridge_fast import fast_generate, reference
from poebridge_fast.baselines import autoregressive_generate
from poebridge_fast.engine.plain import PlainMethod

from .. import drafters, engines
from ..factory import FAMILIES, Letters, padded, tabular, tiny_drafter, tiny_target
from ..oracle import SIGNIFICANCE, BlockOracle, Case, CausalOracle, Oracle, p_value, total_variation

PROMPT = [1, 0, 1]
PAD = 99
TRUNCATIONS = {"top_k": 3, "top_p": 0.85, "min_p": 0.15, "temperature": 1.3}
ENDS = {"repetition_penalty": 1.8, "eos_token_id": (3,), "min_new_tokens": 1}
WHERE = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
PLANTED = pytest.mark.parametrize("planted", [False, True], ids=["sound", "planted"])
SAMPLES = {False: 4096, True: 1024}  # a planted bias must show even in fewer; a GPU draws four times as many


def make_pair(dtype=torch.float32, vocab=4, family="qwen2"):
    target, draft = tiny_target(vocab, family, spread=0.8), tiny_drafter(vocab, spread=0.8)
    if dtype != torch.float32:
        # Tables, so that nothing can round the logits differently. The target's first row has a tie.
        tables = torch.randn(2, vocab + 1, vocab, generator=torch.Generator().manual_seed(3)) * 0.8
        tables[0, 0, 1:3] = tables[0, 0].median()
        tabular(target, tables[0, :vocab])
        tabular(draft.model, tables[1])
    return target.to(dtype), draft.to(dtype)


def skewed(where, purpose, power):
    """A backend whose uniforms of one purpose are raised to a power."""

    def uniforms(true, *arguments):
        u = true(*arguments)
        return u._replace(**{purpose: getattr(u, purpose) ** power})

    return engines.backend_with("auto", where, uniforms=uniforms)


def new_tokens(sequences):
    return [tuple(x for x in row if x != PAD) for row in sequences[:, len(PROMPT) :].tolist()]


def sampling_arguments(case):
    bridge = (
        "mixture_weight",
        "n_parallel_samples",
        "verify_window_size",
        "max_lookahead",
        "high_temperature",
        "tree_size",
    )
    return {name: value for name, value in asdict(case).items() if name not in bridge} | {"do_sample": True}


def call_for(case, where, n):
    return (
        padded([PROMPT], device=where)
        | asdict(case)
        | {"do_sample": True, "seed": 5, "num_return_sequences": n}
    )


def sample(pair, case, where="cpu", n=4096, bias=None, **kind):
    """`bias` is the purpose and the power of skewed uniforms."""
    target, draft = (model and copy.deepcopy(model).to(where) for model in pair)
    request = engines.request_for(
        target, draft=draft, **call_for(case, where, n if where == "cpu" else 4 * n)
    )
    engine = engines.engine_for(target, draft, request, backend=bias and skewed(where, *bias), **kind)
    samples = engines.new_tokens(engine, request)
    assert where == "cpu" or len(engine.method.graphs)
    return samples


def judge(samples, exact, planted):
    p = p_value(samples, exact)
    assert p < SIGNIFICANCE if planted else p > SIGNIFICANCE


@WHERE
@PLANTED
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        pytest.param(Case(0.5), torch.float32, id="two windows a pass"),
        pytest.param(Case(0.7, 1, 1, 3, **TRUNCATIONS), torch.float32, id="three windows a pass, truncation"),
        pytest.param(Case(0.5, 1, 2, 3, **ENDS), torch.float32, id="a short last window, penalty, end id"),
        pytest.param(Case(0.3, 1, 4, 2, temperature=0.7), torch.float32, id="a lookahead below the window"),
        pytest.param(Case(0.5), torch.bfloat16, id="bf16"),
        pytest.param(Case(0.5, **TRUNCATIONS), torch.bfloat16, id="bf16, truncation"),
        pytest.param(Case(0.5, **ENDS), torch.bfloat16, id="bf16, penalty, end id"),
    ],
)
def test_one_candidate_follows_the_bridge(case, dtype, planted, where):
    pair = make_pair(dtype)
    bias = ("accept", 2.5) if planted else None
    judge(sample(pair, case, where, SAMPLES[planted], bias), Oracle(*pair, PROMPT, case).bridged(), planted)


@WHERE
@PLANTED
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        pytest.param(Case(0.5, 1, 3, 4, tree_size=7), torch.float32, id="no truncation"),
        pytest.param(Case(0.7, 1, 3, 4, **TRUNCATIONS, tree_size=5), torch.float32, id="truncation"),
        pytest.param(Case(0.7, 1, 1, 3, **ENDS, tree_size=9), torch.float32, id="depth 1, penalty, end id"),
        pytest.param(Case(0.9, 1, 4, 2, tree_size=12), torch.float32, id="nodes past the drafter's rows"),
        pytest.param(Case(0.5, **TRUNCATIONS, tree_size=6), torch.bfloat16, id="bf16, truncation"),
    ],
)
def test_one_candidate_follows_the_bridge_on_a_tree(case, dtype, planted, where):
    pair = make_pair(dtype)
    bias = ("draft", 1.6) if planted else None
    judge(sample(pair, case, where, SAMPLES[planted], bias), Oracle(*pair, PROMPT, case).bridged(), planted)


@WHERE
@pytest.mark.parametrize(
    "case",
    [Case(0.9), Case(0.9, 1, 3, 4, tree_size=3), Case(0.9, 2, 2, 3, 3, 0.7, 1.5)],
    ids=["windows", "tree", "two candidates"],
)
def test_tokens_that_the_drafter_lacks_are_left_to_the_target(case, where):
    # Token 3 is a little over a tenth as likely as the best after token 1, and a little under after 2.
    table = torch.tensor([[0, 1, 0.5, 2], [2, 0, 1.5, -0.2], [0, 1.5, 2, -0.4], [1, 0, 2, -3]])
    pair = tabular(tiny_target(4), table), tiny_drafter(3, spread=1.5, tokenizer=Letters("abc#"))
    samples = sample(pair, case, where, tokenizer=Letters("abcx"))
    for share in (0.1, 0.08, 0.12):
        judge(samples, Oracle(*pair, PROMPT, case, share).bridged(), planted=share != 0.1)


@WHERE
@PLANTED
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case(0.8, 1, 3, 3), id="a window"),
        pytest.param(Case(0.8, 2, 3, 3, 3, 0.7, 1.5), id="two windows"),
        pytest.param(Case(0.8, 1, 3, 3, **TRUNCATIONS, tree_size=7), id="tree, truncation"),
        pytest.param(Case(0.8, 3, 3, 3, 3, 0.7, 1.5, **ENDS, tree_size=5), id="three on a tree, end id"),
        pytest.param(Case(0, 1, 3, 3), id="exact window"),
        pytest.param(Case(0, 1, 3, 3, **TRUNCATIONS, tree_size=6), id="exact tree"),
    ],
)
def test_a_block_drafter_keeps_the_promises(case, planted, where):
    target = tiny_target(4, spread=0.8)
    pair = target, drafters.tiny_block(target, block_size=3)
    oracle, bias = BlockOracle(*pair, PROMPT, case), ("draft", 2.5) if planted else None
    exact = oracle.bridged() if case.mixture_weight else oracle.target_alone()
    judge(sample(pair, case, where, SAMPLES[planted], bias), exact, planted)


@WHERE
@PLANTED
@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        pytest.param(Case(0.8, 1, 3, tree_size=7), (1, 3, 5), id="no truncation"),
        pytest.param(
            Case(0.7, 1, 2, **TRUNCATIONS | ENDS, tree_size=6), (1, 3), id="truncation, penalty, end id"
        ),
        pytest.param(Case(0.8, 3, 2, 4, 3, 0.7, 1.5, tree_size=5), (1, 3), id="three candidates"),
        pytest.param(Case(0, 1, 3, **TRUNCATIONS, tree_size=7), (1, 3, 5), id="exact"),
    ],
)
def test_a_causal_drafter_keeps_the_promises(case, sizes, planted, where):
    pair = tiny_target(4, spread=0.8), drafters.tiny_causal(4, spread=1.5)
    oracle, bias = CausalOracle(*pair, PROMPT, case, sizes), ("draft", 1.6) if planted else None
    exact = oracle.bridged() if case.mixture_weight else oracle.target_alone()
    judge(sample(pair, case, where, SAMPLES[planted], bias), exact, planted)


@WHERE
@PLANTED
@pytest.mark.parametrize(
    ("family", "case"),
    [
        pytest.param("qwen3_5_moe_text", Case(0.8, 2, 3, 3, 3, 0.7, 1.5), id="a hybrid, two windows"),
        pytest.param("qwen3_5_moe_text", Case(0.5, 1, 3, 4, tree_size=7), id="a hybrid, a tree"),
        pytest.param(
            "gemma4_text", Case(0, 1, 3, 4, **TRUNCATIONS, tree_size=6), id="Gemma 4, an exact tree"
        ),
    ],
)
def test_hybrids_and_experts_keep_the_promises(family, case, planted, where):
    sizes = {"num_hidden_layers": 2} | FAMILIES[family] | {"tie_word_embeddings": False}
    pair = tiny_target(4, family, spread=0.8, **sizes), tiny_drafter(4, spread=0.8)
    oracle, bias = Oracle(*pair, PROMPT, case), ("draft", 2.5) if planted else None
    exact = oracle.bridged() if case.mixture_weight else oracle.target_alone()
    judge(sample(pair, case, where, 1024, bias), exact, planted)


def test_the_test_tells_which_nodes_a_causal_drafter_has_read():
    pair, case = (
        (tiny_target(4, spread=0.8), drafters.tiny_causal(4, spread=1.5)),
        Case(0.8, 1, 3, tree_size=7),
    )
    judge(sample(pair, case), CausalOracle(*pair, PROMPT, case, (1, 2, 3)).bridged(), planted=True)


def test_the_test_tells_one_tree_from_another():
    pair, case = make_pair(), Case(0.9, 1, 4, 2, tree_size=12)
    judge(sample(pair, case), Oracle(*pair, PROMPT, replace(case, tree_size=4)).bridged(), planted=True)


def test_the_test_tells_an_elastic_window_from_a_fresh_pass_every_round():
    pair, case = make_pair(), Case(0.7, 1, 1, 4)
    oracle, samples = Oracle(*pair, PROMPT, case), sample(pair, case)
    judge(samples, oracle.bridged(), planted=False)
    judge(samples, oracle.bridged(elastic=False), planted=True)


AT_ZERO = [
    pytest.param(Case(0, 4, 3, 4, high_temperature=2.0), torch.float32, id="no truncation"),
    pytest.param(Case(**TRUNCATIONS), torch.float32, id="truncation"),
    pytest.param(Case(0, 1, 4, 4, **ENDS), torch.float32, id="penalty, end id"),
    pytest.param(Case(0, 4, 3, 4, high_temperature=2.0, tree_size=9), torch.float32, id="tree"),
    pytest.param(
        Case(**TRUNCATIONS | ENDS, tree_size=6), torch.float32, id="tree, truncation, penalty, end id"
    ),
    pytest.param(Case(), torch.bfloat16, id="bf16"),
    pytest.param(Case(**TRUNCATIONS), torch.bfloat16, id="bf16, truncation"),
]


@WHERE
@PLANTED
@pytest.mark.parametrize(("case", "dtype"), AT_ZERO)
def test_weight_zero_follows_the_target(case, dtype, planted, where):
    pair = make_pair(dtype, family="llama")
    bias = ("draft", 1.6) if planted else None
    judge(
        sample(pair, case, where, SAMPLES[planted], bias), Oracle(*pair, PROMPT, case).target_alone(), planted
    )


@PLANTED
def test_the_oracles_target_is_that_of_generate(planted):
    pair, case = make_pair(), Case(**TRUNCATIONS | ENDS)
    arguments = sampling_arguments(replace(case, repetition_penalty=1.3) if planted else case)
    out = pair[0].generate(**padded([PROMPT]), **arguments, num_return_sequences=4096, pad_token_id=3)
    samples = [tuple(row[: row.index(3) + 1] if 3 in row else row) for row in out[:, len(PROMPT) :].tolist()]
    judge(samples, Oracle(*pair, PROMPT, case).target_alone(), planted)


@WHERE
@PLANTED
def test_the_autoregressive_baseline_follows_the_target(planted, where):
    pair, case = make_pair(), Case(**TRUNCATIONS | ENDS)
    exact = Oracle(*pair, PROMPT, case).target_alone()
    bias = ("draft", 1.6) if planted else None
    judge(sample((pair[0], None), case, where, bias=bias, kind=PlainMethod), exact, planted)


@pytest.mark.slow
def test_several_candidates_on_a_tree_need_new_uniforms_in_every_round():
    pair, case = make_pair(), Case(0.9, 3, 2, 3, 3, 0.7, 1.5, tree_size=4)
    by_position = engines.backend_with(
        "torch",
        "cpu",
        uniforms=lambda true, keys, _, positions, *rest: true(keys, positions * 0, positions, *rest),
    )
    request = engines.request_for(pair[0], **call_for(case, "cpu", 16384))
    exact = Oracle(*pair, PROMPT, case).bridged()
    for backend in (None, by_position):
        samples = engines.new_tokens(engines.engine_for(*pair, request, backend=backend), request)
        judge(samples, exact, planted=backend is not None)


@pytest.mark.parametrize("tree_size", [0, 5])
def test_the_samples_here_are_those_of_the_entry_points(tree_size):
    pair, case = make_pair(), Case(0.8, 3, 2, 3, 3, 1.0, 2.0, top_p=0.95, **ENDS, tree_size=tree_size)
    out = fast_generate(pair[0], draft_model=pair[1], pad_token_id=PAD, **call_for(case, "cpu", 50))
    assert new_tokens(out) == sample(pair, case, n=50)
    arguments = padded([PROMPT]) | sampling_arguments(case) | {"seed": 5, "num_return_sequences": 50}
    out = autoregressive_generate(pair[0], pad_token_id=PAD, **arguments)
    assert new_tokens(out) == sample((pair[0], None), replace(case, mixture_weight=0), n=50, kind=PlainMethod)


@WHERE
@PLANTED
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        pytest.param(Case(0.7, 3, 2, 3, 3, 0.7, 1.5), torch.float32, id="mixed temperatures"),
        pytest.param(
            Case(0.8, 3, 2, 3, 3, 1.0, 2.0, top_p=0.95, **ENDS), torch.float32, id="truncation, end id"
        ),
        pytest.param(Case(0.7, 3, 2, 3, 3, 0.7, 1.5), torch.bfloat16, id="bf16"),
        pytest.param(Case(0.7, 3, 2, 3, 3, 0.7, 1.5, tree_size=4), torch.float32, id="tree"),
        pytest.param(
            Case(0.8, 3, 2, 3, 4, 1.0, 2.0, top_p=0.95, **ENDS, tree_size=5),
            torch.float32,
            id="tree, truncation, end id",
        ),
    ],
)
def test_several_candidates_follow_their_exact_distribution(case, dtype, planted, where):
    pair = make_pair(dtype)
    bias = ("select", 30) if planted else None
    judge(sample(pair, case, where, SAMPLES[planted], bias), Oracle(*pair, PROMPT, case).bridged(), planted)


@WHERE
@PLANTED
@pytest.mark.parametrize("tree_size", [0, 3], ids=["windows", "tree"])
def test_more_candidates_approach_the_target(tree_size, planted, where):
    pair, case = make_pair(vocab=3), Case(0.9, 1, 2, 2, 2, tree_size=tree_size)
    exact = Oracle(*pair, PROMPT, case).target_alone()
    bias = ("select", 1000) if planted else None  # candidate 0 nearly always wins
    one, few, many = (
        total_variation(sample(pair, replace(case, n_parallel_samples=k), where, 1024, bias), exact)
        for k in (1, 4, 32)
    )
    assert one > 0.2
    assert (one > few > many and many < 0.08) != planted  # sampling noise alone gives about 0.035


@PLANTED
@pytest.mark.parametrize(
    "case",
    [
        Case(0.5, 1, 1, 2, 3, **TRUNCATIONS | ENDS),
        Case(0.7, 2, 2, 2, 2, 0.7, 1.5),
        Case(0.7, 1, 2, 2, 3, **TRUNCATIONS | ENDS, tree_size=5),
        Case(0.7, 2, 2, 1, 3, 0.7, 1.5, tree_size=3),
    ],
    ids=["one candidate", "two candidates", "one on a tree", "two on a tree"],
)
def test_the_reference_follows_the_oracle(monkeypatch, case, planted):
    oracle = Oracle(*make_pair(), PROMPT, case)
    if planted:
        true = reference.draw
        monkeypatch.setattr(reference, "draw", lambda weights, u: true(weights, u**2))

    def generate():
        return reference.generate(
            lambda text, n: torch.from_numpy(oracle.d(tuple(text[len(PROMPT) :]))[:n]),
            lambda text: torch.from_numpy(oracle.a(tuple(text[len(PROMPT) :]))),
            PROMPT, max_new_tokens=case.max_new_tokens, w=case.mixture_weight, temperatures=case.temperatures,
            temperature=case.temperature, window=case.verify_window_size, lookahead=case.max_lookahead,
            truncation=reference.Truncation(case.top_k, case.top_p, case.min_p),
            stop_ids=case.eos_token_id or (), tree_size=case.tree_size,
        )  # fmt: skip

    judge([tuple(generate()) for _ in range(200 if planted else 800)], oracle.bridged(), planted)
