"""Reading a checkpoint's `quantization_config`: the scheme of each module, or why we cannot hold it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..families import BY_MODEL_TYPE, NAMES
from ..weights.formats import QUANTIZED
from .checkpoint import Checkpoint
from .schemes import Awq, Float8, Gptq, Multiplied, PackedInts, Scheme

READABLE = "4-bit AWQ (GEMM), GPTQ, compressed-tensors W4A16, and FP8"
# How a saved model names its config groups. Any other key there would be refused by compressed-tensors.
OUR_GROUP = "poebridge_{}"
OUR_EMBEDDINGS = "poebridge_int8_embeddings"  # beside the groups: the modules that are `Multiplied`
_EVERY = ("Linear",)


class OtherLayoutError(ValueError):
    """Our formats cannot hold a checkpoint exactly. The text completes "it is quantised ..."."""


class Layout(NamedTuple):
    """Patterns are compressed-tensors': a module's name, "re:" and a regular expression, or "Linear"."""

    rules: Sequence[tuple[Sequence[str], Scheme]]
    ignored: Sequence[str]

    def schemes(self, names: Sequence[str]) -> list[Scheme]:
        """For a linear map that goes by these names. A rule that names it beats one for all."""
        named = [scheme for patterns, scheme in self.rules if _matches(patterns, names)]
        return named or [scheme for patterns, scheme in self.rules if _matches(patterns, _EVERY)]

    def ignores(self, names: Sequence[str]) -> bool:
        return _matches(self.ignored, names)


def layout_of(checkpoint: Checkpoint) -> Layout:
    """For a checkpoint that is quantised."""
    try:
        config = checkpoint.quantization
        method = config.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in config else None)
        _refuse_if(method not in _READERS, f"by the method {method!r}")
        layout = _READERS[method](config)
        for patterns in (layout.ignored, *(patterns for patterns, _ in layout.rules)):
            _matches(patterns, _EVERY)
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise OtherLayoutError(f"by a quantization_config that is malformed ({error!r})") from error
    kind = "trained drafter" if checkpoint.is_trained_drafter else checkpoint.settings["model_type"]
    _refuse_if(kind not in BY_MODEL_TYPE, f"by {method!r}, but is a {kind}, not a {NAMES}")
    return layout


def _matches(patterns: Sequence[str], names: Sequence[str]) -> bool:
    expressions = [re.compile(p[3:]) for p in patterns if p.startswith("re:")]
    return any(name in patterns or any(each.match(name) for each in expressions) for name in names)


def _refuse_if(condition: object, how: str) -> None:
    if condition:
        raise OtherLayoutError(how)


def _group(size: Any, multiple: int) -> int | None:
    if size == -1:
        return None
    is_held = type(size) is int and size > 0 and size % multiple == 0
    _refuse_if(not is_held, f"in groups of {size!r} inputs, which is no multiple of {multiple}")
    return size


def _blocks(size: Any, scale_name: str, rounds_inputs: bool = True) -> Float8:
    is_pair = len(size) == 2 and all(type(side) is int and side > 0 for side in size)
    _refuse_if(not is_pair, f"in blocks of {size!r}")
    return Float8(_group(size[1], 128), size[0], scale_name, rounds_inputs)


def _for_all(config: Mapping[str, Any], *schemes: Scheme) -> Layout:
    """transformers' own methods leave out the head, and each module whose name holds one of some words."""
    words = config.get("modules_to_not_convert") or config.get("ignored_layers") or ()
    ignored = ["lm_head", *(f"re:.*{re.escape(word)}" for word in words)]
    return Layout([(_EVERY, scheme) for scheme in schemes], ignored)


def _awq(config: Mapping[str, Any]) -> Layout:
    version = (config.get("version") or config.get("format") or "gemm").lower()
    _refuse_if(version != "gemm", f"in AWQ's {version!r} version")
    _refuse_if(config.get("backend") == "llm-awq", "in AWQ's 'llm-awq' version")
    _refuse_if(config.get("bits", 4) != 4, f"by AWQ to {config.get('bits')!r} bits")
    _refuse_if(not config.get("zero_point", True), "by AWQ without zero points")
    _refuse_if(config.get("desc_act"), "in activation order (desc_act)")
    return _for_all(config, Awq(_group(config.get("group_size", 128), 32)))


def _gptq(config: Mapping[str, Any]) -> Layout:
    """GPTQModel's `dynamic` gives some modules other settings, or with "-:" leaves them in floats."""
    version = (config.get("checkpoint_format") or config.get("format") or "gptq").lower()
    version = "marlin" if config.get("is_marlin_format") else version
    _refuse_if(version not in ("gptq", "gptq_v2"), f"in GPTQ's {version!r} format")
    _refuse_if(config.get("rotation"), "by GPTQ after a rotation")

    def scheme(own: Mapping[str, Any]) -> Gptq:
        bits, words = own["bits"], own.get("pack_dtype", "int32")
        _refuse_if(words != "int32", f"by GPTQ into words of {words!r}")
        _refuse_if(type(bits) is not int or bits not in (4, 8), f"by GPTQ to {bits!r} bits")
        _refuse_if(bits == 8 and not own.get("sym", True), "by GPTQ to 8 bits with zero points")
        group = _group(own.get("group_size", 128), 32)
        return Gptq(group, int(version == "gptq"), bits=bits, needs_order=bool(group and own.get("desc_act")))

    usual = _for_all(config, scheme(config))
    rules, ignored = [*usual.rules], [x for x in usual.ignored if x != "lm_head" or not config.get("lm_head")]
    for pattern, changes in (config.get("dynamic") or {}).items():
        if pattern.startswith("-:"):
            ignored.append(f"re:{pattern[2:]}")
        else:
            rules.append(([f"re:{pattern.removeprefix('+:')}"], scheme({**config, **changes})))
    return Layout(rules, ignored)


def _fp8(config: Mapping[str, Any]) -> Layout:
    for name, usual in (("fmt", "e4m3"), ("scale_fmt", "float")):
        _refuse_if((config.get(name) or usual) != usual, f"to FP8 with {name}={config.get(name)!r}")
    _refuse_if(config.get("kv_cache_scheme"), "with a quantised KV cache (kv_cache_scheme)")
    if size := config.get("weight_block_size"):
        return _for_all(config, _blocks(size, "weight_scale_inv"))
    # Where the size is left out, transformers means its default, and AutoFP8 means one scale for a tensor.
    whole = (Float8(None, None, name) for name in ("weight_scale", "weight_scale_inv"))
    return _for_all(config, *whole, _blocks((128, 128), "weight_scale_inv"))


def _fbgemm(config: Mapping[str, Any]) -> Layout:
    return _for_all(config, Float8(None, 1))


def _compressed_tensors(config: Mapping[str, Any]) -> Layout:
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    _refuse_if(sparsity != "dense", f"with sparsity, in the format {sparsity!r}")
    _refuse_if(config.get("kv_cache_scheme"), "with a quantised KV cache (kv_cache_scheme)")
    _refuse_if(config.get("transform_config"), "with transforms (transform_config)")
    rules, ours = [], set(map(OUR_GROUP.format, QUANTIZED))
    for name, group in config["config_groups"].items():
        scheme = _scheme(group, group.get("format") or config["format"])
        is_plain = group["weights"].get("symmetric", True) and not scheme.needs_order
        rules.append((group["targets"], replace(scheme, is_ours=name in ours and is_plain)))
    rules.append((config.get(OUR_EMBEDDINGS) or (), Multiplied(32, True, bits=8, is_ours=True)))
    return Layout(rules, config.get("ignore") or ())


def _scheme(group: Mapping[str, Any], stored_as: str) -> Scheme:
    formats = ("pack-quantized", "float-quantized", "naive-quantized")
    _refuse_if(stored_as not in formats, f"in compressed-tensors' format {stored_as!r}")
    weights, inputs = group["weights"], group.get("input_activations")
    kind, size, is_symmetric = _number(weights), weights.get("group_size"), weights.get("symmetric", True)
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    is_ordered = weights.get("actorder") in ("group", "dynamic", True)
    _refuse_if(is_ordered and strategy != "group", f"in activation order by the strategy {strategy!r}")
    _refuse_if(group.get("output_activations"), "with quantised output_activations")
    _refuse_if(inputs and not kind == _number(inputs) == "float8", f"to {kind} with {_number(inputs)} inputs")
    is_held = kind == "int4" or (kind == "int8" and is_symmetric)
    if is_held and stored_as == "pack-quantized" and strategy in ("group", "channel"):
        size = _group(size, 32) if strategy == "group" else None
        return PackedInts(size, is_symmetric, bits=4 if kind == "int4" else 8, needs_order=is_ordered)
    if kind == "float8" and is_symmetric and stored_as != "pack-quantized":
        if strategy == "block":
            return _blocks(weights["block_structure"], "weight_scale", bool(inputs))
        if strategy in ("channel", "tensor"):
            return Float8(None, 1 if strategy == "channel" else None, rounds_inputs=bool(inputs))
    raise OtherLayoutError(f"to {kind} by the strategy {strategy!r}, in the format {stored_as!r}")


def _number(arguments: Mapping[str, Any] | None) -> str:
    return f"{(arguments or {}).get('type', 'int')}{(arguments or {}).get('num_bits', 8)}"


_READERS: dict[Any, Callable[[Mapping[str, Any]], Layout]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
}
