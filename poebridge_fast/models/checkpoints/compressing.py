"""A quantised model as compressed-tensors stores one: its tensors, and its `quantization_config`."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from poebridge_kernels.packed import PANEL

from ... import backends
from ..weights import panels
from ..weights.formats import AFFINE4_32, AFFINE4_128, E4M3_128, FP8, INT4, INT8, Linear, Packed, WeightFormat
from ..weights.modules import QuantizedEmbedding, QuantizedModule, linear_of
from ..weights.quantized import pieces_of
from . import places
from .quantization_config import OUR_EMBEDDINGS, OUR_GROUP
from .schemes import Float8, PackedInts, Scheme, words_of
from .shards import Planned

# A format repeats a checkpoint's scales for each of its own groups, and stores zero points that were implied.
# So the first of these that holds all of its modules is saved, which is what other runtimes do best.
_SCHEMES: dict[WeightFormat, Sequence[Scheme]] = {
    INT4: [PackedInts(32, True)],
    INT8: [PackedInts(32, True, bits=8)],
    AFFINE4_32: [PackedInts(32, True), PackedInts(32, False)],
    AFFINE4_128: [PackedInts(group, is_symmetric) for group in (None, 128) for is_symmetric in (True, False)],
    FP8: [Float8(None, 1)],
    E4M3_128: [
        Float8(group, height, rounds_inputs=False) for group, height in ((None, 1), (128, 128), (128, 1))
    ],
}
_ROUNDED_INPUTS = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "token", "dynamic": True}


class Compressed(NamedTuple):
    tensors: dict[str, Planned]
    embedding_scales: dict[str, Planned]  # which other runtimes must not see; see `Multiplied`
    config: dict[str, Any] | None  # None if no module is quantised


def compressed(model: Any) -> Compressed:
    tensors: dict[str, Planned] = {}
    embeddings: dict[str, Linear] = {}
    by_format: dict[WeightFormat, dict[str, Linear]] = {}  # each under its stored name
    targets: dict[WeightFormat, list[str]] = {}
    ignored, dtype = [], model.dtype
    for name, module in model.named_modules():
        own: dict[str, Tensor] = {}
        nn.Module._save_to_state_dict(module, own, "", False)
        if isinstance(module, QuantizedModule):
            _check_savable(name, module)
            own = {key: x for key, x in own.items() if key == "bias"}
        if name == "lm_head" and is_tied(model):
            ignored.append(name)
            own.pop("weight", None)
        elif isinstance(module, QuantizedEmbedding):
            embeddings[name] = linear_of(module, dtype)
        elif isinstance(module, QuantizedModule):
            targets.setdefault(module.format, []).append(_pattern(model, name))
            by_format.setdefault(module.format, {}).update(_parts(model, name, linear_of(module, dtype)))
        elif isinstance(getattr(module, "weight", None), Tensor) and module.weight.ndim == 2:
            ignored.append(_pattern(model, name))
        elif any(x.ndim == 3 for key, x in own.items() if key != "weight"):  # experts in floats
            ignored.append(rf"re:{re.escape(name)}\.")
        if places.is_stack(model, name) and "weight" in own:
            parts = _parts(model, name, linear_of(module, dtype)).items()
            tensors |= {f"{part}.weight": Planned.of(linear.weight) for part, linear in parts}
        else:
            tensors |= {f"{name}.{key}".removeprefix("."): Planned.of(x) for key, x in own.items()}
    if not by_format:
        return Compressed(tensors, {}, None)
    groups = {}
    for form in by_format:
        scheme = _scheme_for(form, by_format[form])
        for name, linear in by_format[form].items():
            tensors |= {f"{name}.{key}": each for key, each in _tensors(linear, scheme).items()}
        named = (
            targets[form] if len(by_format) > 1 else ["Linear"]
        )  # transformers takes the first that matches
        groups[OUR_GROUP.format(form.name)] = {"targets": named, **_group(scheme)}
    formats = {group["format"] for group in groups.values()}
    config = {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored,
        OUR_EMBEDDINGS: list(embeddings),
    }
    scales = {
        f"{name}.weight_scale": _tensors(x, *_SCHEMES[INT8])["weight_scale"] for name, x in embeddings.items()
    }
    return Compressed(
        tensors | {f"{name}.weight": _multiplied(x) for name, x in embeddings.items()}, scales, config
    )


def _check_savable(name: str, module: QuantizedModule) -> None:
    if module.format not in _SCHEMES or module.order is not None:
        how = module.format.name if module.order is None else "activation order"
        raise ValueError(
            f"this model cannot be saved: {name} is in {how}, which is not written as compressed-tensors. "
            "Keep the files that it was loaded from"
        )


def _multiplied(embedding: Linear) -> Planned:
    def pieces() -> Iterator[Tensor]:
        device = embedding.weight.device
        for rows in pieces_of(embedding.outputs, embedding.inputs):
            yield embedding.embed(torch.arange(rows.start, rows.stop, device=device), backends.eager(device))

    return Planned(torch.bfloat16, (embedding.outputs, embedding.inputs), pieces)


def is_tied(model: Any) -> bool:
    return model.lm_head.weight is model.get_input_embeddings().weight


def _parts(model: Any, name: str, linear: Linear) -> dict[str, Linear]:
    """Experts are stored apart, as other runtimes read them."""
    if not places.is_stack(model, name):
        return {name: linear}
    found = {}
    for index, place in enumerate(places.apart(model, name, name)):
        rest, size = linear.from_output(index * place.outputs), place.outputs
        own: dict[str, Any] = {key: x[:size] for key, x in rest.tensors.items()}
        own["weight"] = rest.weight[: size // linear.format.panel]
        found[place.module] = replace(rest, outputs=size, **own)
    return found


def _pattern(model: Any, name: str) -> str:
    """What the config calls a module."""
    if not places.is_stack(model, name):
        return name
    parent, _, last = name.rpartition(".")
    return rf"re:{re.escape(parent)}\.\d+\.({'|'.join(places.APART[last])})$"


def _scheme_for(form: WeightFormat, linears: Mapping[str, Linear]) -> Scheme:
    *coarser, finest = _SCHEMES[form]
    holding = (each for each in coarser if all(_holds(each, linear) for linear in linears.values()))
    scheme = next(holding, finest)
    for name, linear in linears.items():
        if scheme.group and linear.inputs > scheme.group and linear.inputs % scheme.group:
            warnings.warn(
                f"{name} has {linear.inputs} inputs, which is no multiple of its groups of {scheme.group}: "
                "load_target reads that, but other runtimes refuse or misread it",
                stacklevel=5,
            )
            break
    return scheme


def _holds(scheme: Scheme, linear: Linear) -> bool:
    scales, zeros = _scales(linear)
    if isinstance(scheme, Float8):
        blocks = scales.split(scheme.height) if scheme.height != 1 else ()
        if not all((block == block[:1]).all() for block in blocks):
            return False
    elif isinstance(scheme, PackedInts) and scheme.is_symmetric and zeros is not None and (zeros != 8).any():
        return False
    is_even = all(x is None or (x == x[:, :1]).all() for x in (scales, zeros))
    return scheme.group is not None or is_even


def _group(scheme: Scheme) -> dict[str, Any]:
    weights: dict[str, Any] = {"num_bits": scheme.bits, "dynamic": False, "strategy": "channel"}
    if isinstance(scheme, Float8):
        weights |= {"type": "float", "symmetric": True}
        if scheme.group:
            weights |= {"strategy": "block", "block_structure": [scheme.height, scheme.group]}
        inputs = _ROUNDED_INPUTS if scheme.rounds_inputs else None
        return {"format": "float-quantized", "weights": weights, "input_activations": inputs}
    assert isinstance(scheme, PackedInts)
    weights |= {"type": "int", "symmetric": scheme.is_symmetric}
    if scheme.group:
        weights |= {"strategy": "group", "group_size": scheme.group}
    return {"format": "pack-quantized", "weights": weights, "input_activations": None}


def _tensors(linear: Linear, scheme: Scheme) -> dict[str, Planned]:
    """Only their shapes are kept until they are written."""
    shapes = {name: each.shapes[0] for name, each in scheme.expected(linear.outputs, linear.inputs).items()}
    (levels, *_), (_, groups) = shapes, shapes["weight_scale"]
    is_float = isinstance(scheme, Float8)
    height = (scheme.height or 1) if isinstance(scheme, Float8) else 1

    def zeros() -> Iterator[Tensor]:
        found = _scales(linear)[1]
        assert found is not None
        yield words_of(found[:, :groups].T).T

    found = {
        levels: Planned(
            torch.float8_e4m3fn if is_float else torch.int32, shapes[levels], lambda: _levels(linear, scheme)
        ),
        "weight_scale": Planned(
            _scale_dtype(linear),
            shapes["weight_scale"],
            lambda: (x[::height, :groups] for x in _scale_pieces(linear, height)),
        ),
    }
    if "weight_zero_point" in shapes:
        found["weight_zero_point"] = Planned(torch.int32, shapes["weight_zero_point"], zeros)
    if not is_float:
        found["weight_shape"] = Planned.of(torch.tensor([linear.outputs, linear.inputs]))
    return found


def _levels(linear: Linear, scheme: Scheme) -> Iterator[Tensor]:
    for rows in pieces_of(linear.outputs, linear.inputs):
        if isinstance(linear.format, Packed):
            own = linear.weight.detach()[rows.start // PANEL : -(-rows.stop // PANEL)]
            words = panels.level_rows(own, linear.format.form)[: rows.stop - rows.start]
        else:
            words = linear.weight.detach()[rows]
        if isinstance(scheme, Float8):
            yield words.contiguous().view(torch.float8_e4m3fn)[:, : linear.inputs]
        else:
            yield words[:, : -(-linear.inputs * scheme.bits // 32)]


def _scales(linear: Linear, rows: slice | None = None) -> tuple[Tensor, Tensor | None]:
    """float32 [rows, the format's groups], and any zero points. The rows start at a panel."""
    first, end = (0, linear.outputs) if rows is None else (rows.start, min(rows.stop, linear.outputs))
    if not isinstance(linear.format, Packed):
        assert linear.scale is not None
        return linear.scale.detach().view(torch.float32)[first:end, None], None
    own = linear.weight.detach()[first // PANEL : -(-end // PANEL)]
    scales, zeros = panels.scale_rows(own, linear.format.form)
    return scales[: end - first], None if zeros is None else zeros[: end - first]


def _scale_pieces(linear: Linear, height: int) -> Iterator[Tensor]:
    """A large embedding's scales would take much memory at once."""
    step = 256 * PANEL * height
    return (_scales(linear, slice(first, first + step))[0] for first in range(0, linear.outputs, step))


def _scale_dtype(linear: Linear) -> torch.dtype:
    """The smallest that loses nothing; other runtimes expect the model's own."""
    if linear.format in (INT4, INT8):
        return torch.bfloat16
    scales = _scales(linear)[0]
    short = (each for each in (linear.dtype, torch.bfloat16, torch.float16) if each.itemsize == 2)
    return next((each for each in short if torch.equal(scales.to(each).float(), scales)), torch.float32)
