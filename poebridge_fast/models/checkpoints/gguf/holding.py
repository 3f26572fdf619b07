"""The format in which each of a GGUF's quantised matrices is held, and putting them into a model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .... import backends
from ...weights import ggml
from ...weights.formats import INT8, Quantized
from ...weights.quantized import pieces_of, replace_modules
from ..checkpoint import Checkpoint
from ..float_weights import FloatWeights
from .file import Gguf
from .views import FLOAT_KINDS, View


def hold(model: Any, checkpoint: Checkpoint, floats: FloatWeights, device: torch.device) -> None:
    """A type that we have keeps its levels and scales. Any other is widened to int8.

    Other tensors, such as a router that is no `nn.Linear`, are left to be read as floats. On the meta device
    nothing is read.
    """
    files = checkpoint.files
    assert isinstance(files, Gguf)
    modules = (x for x in model.named_modules() if isinstance(x[1], nn.Linear | nn.Embedding))
    keys = {name: floats.key_of(f"{name}.weight") for name, _ in modules}
    views = {name: files.views[key] for name, key in keys.items()}
    formats = {name: form for name, view in views.items() if (form := _format_of(view)) is not None}

    def pieces(name: str) -> Iterator[dict[str, Tensor]]:
        view = views[name]
        for rows in pieces_of(*model.get_submodule(name).weight.shape) if device.type != "meta" else ():
            if view.kind not in ggml.FORMATS:
                yield INT8.pack(floats.read(f"{name}.weight", rows))
                continue
            extremes = ggml.scale_extremes(blocks := view.blocks(rows), view.kind)
            checkpoint.check_extremes(torch.float16, {keys[name]: extremes}, ())
            yield {"weight": ggml.repack(blocks, view.kind)}

    replace_modules(model, formats, device, pieces)
    for name, view in views.items():
        if view.kind in ggml.FORMATS and view.columns is not None:  # a block cannot be taken apart
            model.get_submodule(name).order = torch.from_numpy(np.argsort(view.columns)).to(
                device, torch.int32
            )


def _format_of(view: View) -> Quantized | None:
    if all(each.kind in FLOAT_KINDS for each in view.parts):
        return None
    return ggml.FORMATS.get(view.kind or "", INT8 if backends.has_native() else None)
