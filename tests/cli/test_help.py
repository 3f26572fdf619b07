"""The defaults that `--help` states are those that each command applies."""

import re
from types import SimpleNamespace

import pytest
import torch

from poebridge_fast import toy
from poebridge_fast.answering.settings import OPEN_BUDGET
from poebridge_fast.cli import compare, evaluate, sweep
from poebridge_fast.cli.main import build_parser
from poebridge_fast.cli.plan import plan_of
from poebridge_fast.config import OPTIONS, SAMPLING
from poebridge_fast.models.drafters.loading import load_draft_model, spec_named
from poebridge_fast.models.drafters.lookup import LOOKUP

from ..checkpoints import edit_json
from ..factory import MINI

CONFIG = "the target's generation config"
OWN = {"temperature": 0.6, "top_p": 0.8, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}
PLAIN = ("n_parallel_samples", "max_lookahead", "high_temperature", "n_low_temp_samples", "selection")
PLAIN += ("backend", "attention")
DECODING = ("generate", "chat", "serve", "compare", "eval", "sweep")


def stated(command):
    """By flag, what its help says in "(default: ...)"."""
    parser = build_parser()._subparsers._group_actions[0].choices[command]
    helps = {action.dest: (action.help or "") % vars(action) for action in parser._actions}
    return {
        name: found[1] for name, text in helps.items() if (found := re.search(r"\(default: (.*)\)", text))
    }


def parsed(command, *flags):
    return build_parser().parse_args([command, "--device", "cpu", *map(str, flags)])


@pytest.fixture(scope="module")
def drafters():
    names = {"masked": toy.DRAFT, "block": toy.BLOCK_DRAFT, "causal": toy.TARGET}
    return {"none": LOOKUP} | {kind: load_draft_model(name, "cpu") for kind, name in names.items()}


@pytest.fixture
def target(tmp_path):
    """The config and tokenizer of a target with sampling settings of its own."""
    for file in (MINI / "target").glob("*.json"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    edit_json(tmp_path / "generation_config.json", do_sample=True, max_new_tokens=None, **OWN)
    return tmp_path


def fixed_trees(drafters):
    """What the help must say of their rows and their depth."""
    none, block, causal = (
        [drafters[kind].options(torch.device(device), tree_size=8) for device in ("cpu", "cuda")]
        for kind in ("none", "block", "causal")
    )
    rows = [shape.rows for kind in ("none", "block", "causal") for shape in drafters[kind].spec.trees]
    masked = drafters["masked"].options()
    assert spec_named("eagle3").trees == spec_named("causal").trees
    assert {spec_named(kind).trees for kind in ("dspark", "dflash2")} == {spec_named("block").trees}
    assert {each.verify_window_size for each in block} == {drafters["block"].model.shape.block_size}
    (depth,) = {each.verify_window_size for each in none}
    return (
        "no drafter: {} on a CPU, {} on a GPU; a block drafter: {} or {}; a causal or EAGLE-3 drafter: "
        "{} or {}; a masked drafter: {}".format(*rows, masked.tree_size or 0),
        f"{depth} with no drafter; a block drafter's block; a causal or EAGLE-3 drafter: "
        f"{causal[0].verify_window_size} on a CPU, {causal[1].verify_window_size} on a GPU; "
        f"a masked drafter: {masked.verify_window_size}",
    )


@pytest.mark.parametrize("command", DECODING)
def test_every_decoding_flag_states_a_default(command):
    flags = {name for name, setting in (OPTIONS | SAMPLING).items() if setting.help}
    assert flags <= stated(command).keys() and "None" not in stated(command).values()


@pytest.mark.parametrize("command", ["generate", "chat", "serve", "compare"])
def test_the_drafting_defaults_are_each_drafters_own(command, drafters):
    says, masked = stated(command), drafters["masked"].options()
    others = [drafters[kind].options() for kind in ("none", "block", "causal")]
    ((w, size, lookup),) = {(x.mixture_weight, x.tree_size, x.prompt_lookup_num_tokens) for x in others}
    bridge = drafters["causal"].options(mixture_weight=0.3)
    if command != "compare":
        assert says["mixture_weight"] == f"{w:g}; a masked drafter: {masked.mixture_weight}"
    assert isinstance(bridge.tree_size, int)
    assert says["tree_size"] == f"{size}, which is a fixed size above w=0; a masked drafter: 0"
    assert not masked.tree_size and masked.kv_window is None and masked.anneal_temp
    assert says["prompt_lookup_num_tokens"] == (
        f"{lookup} on a tree at w=0, else {bridge.prompt_lookup_num_tokens}; "
        f"a masked drafter: {masked.prompt_lookup_num_tokens}"
    )
    deepest = max(each.verify_window_size for each in others)
    assert says["verify_window_size"] == (
        f"at most {deepest} for an auto tree on a CPU; otherwise {fixed_trees(drafters)[1]}"
    )
    assert all(says[name] == str(getattr(each, name)) for name in PLAIN for each in (masked, bridge))


@pytest.mark.parametrize("command", ["generate", "chat", "serve"])
def test_sampling_follows_the_target_unless_the_drafter_is_masked(command, target):
    def applied(draft):
        budget = {} if command == "generate" else {"budget": OPEN_BUDGET}
        return plan_of(parsed(command, "--target", target, "--draft", draft), **budget).settings().given

    says, own, masked = stated(command), applied("none"), applied("toy")
    for name, value in OWN.items():
        assert own[name] == value and says[name] == f"{CONFIG}; a masked drafter: {masked[name]}"
    budget = own["max_new_tokens"]
    words = "no limit" if budget == OPEN_BUDGET else budget
    assert says["max_new_tokens"] == f"{CONFIG}, else {words}; a masked drafter: {words}"
    edit_json(target / "generation_config.json", max_new_tokens=7)
    assert (applied("none")["max_new_tokens"], applied("toy")["max_new_tokens"]) == (7, budget)


def test_compare(monkeypatch, target):
    calls = []
    monkeypatch.setattr(compare, "compare", lambda *given, **_: calls.append(given))
    (args := parsed("compare", "--target", target, "--draft", "none")).run(args)
    ((fixed, defaults, _, grid),), says = calls, stated("compare")
    applied = plan_of(fixed, defaults).settings().given
    assert all(says[name] == str(applied[name]) for name in ("temperature", "max_new_tokens", "seed"))
    assert says["top_p"].startswith(CONFIG) and applied["top_p"] == OWN["top_p"]
    assert says["mixture_weight"] == f"{grid[1]['mixture_weight']}, if there is a drafter"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["eval", "sweep"])
def test_scoring_uses_fixed_trees_and_the_papers_sampling(monkeypatch, command, drafters):
    pytest.importorskip("lm_eval")
    from poebridge_fast.evaluation import runner, tasks

    says, seen = stated(command), SimpleNamespace()
    assert (says["tree_size"], says["verify_window_size"]) == fixed_trees(drafters)

    def configure(loaded, setup, sampling):
        seen.sampling = sampling
        raise InterruptedError

    def compare(args, methods, *_, true=evaluate.compare):
        seen.methods = methods
        true(args, methods)

    monkeypatch.setattr(tasks, "load", lambda *_: None)
    monkeypatch.setattr(runner, "configure", configure)
    monkeypatch.setattr(evaluate, "compare", compare)
    with pytest.raises(InterruptedError):
        (args := parsed(command, "--target", "toy", "--draft", toy.TARGET)).run(args)
    assert {name: says[name] for name in OWN} == {name: str(x) for name, x in seen.sampling.items()}
    bridges = [method.options for method in seen.methods if method.name == "bridge"]
    for name in ("seed", "mixture_weight", *PLAIN):
        values = " ".join(dict.fromkeys(str(getattr(each, name)) for each in bridges))
        assert re.split("[;,]", says[name])[0] == values
    assert {(x.tree_size, x.verify_window_size) for x in bridges} == {drafters["causal"].spec.trees[0]}


def test_sweep_states_its_baselines_and_the_weight_of_no_drafter():
    def baselines(draft):
        methods = sweep.methods(parsed("sweep", "--target", "toy", "--draft", draft))
        return " ".join(dict.fromkeys(each.name for each in methods))

    assert stated("sweep")["baselines"] == f"{baselines('none')}; a masked drafter: all"
    assert baselines("toy") == "drafter target speculative bridge"


@pytest.mark.parametrize("command", DECODING)
def test_the_formats(command):
    masked, block = spec_named("masked"), spec_named("block")
    formats = (block.default_format("cpu"), masked.default_format("cpu"), block.default_format("cuda"))
    words = "{} on a CPU, but {} for a masked drafter; {} on a GPU".format(*(x or "none" for x in formats))
    assert stated(command)["draft_quantize"] == words
    assert stated(command)["quantize"] == "none" and parsed(command).quantize is None


def test_doctor():
    says, args = stated("doctor"), build_parser().parse_args(["doctor"])
    assert (
        says.keys() == {"dtype", "quantize", "draft_quantize", "device", "backend"}
        and says["backend"] == args.backend
    )
