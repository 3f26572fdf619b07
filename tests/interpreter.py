"""Makes Triton's interpreter several times faster, and has it round to FP8 as a GPU does."""

import numpy as np
import torch


def patch_language_once_a_launch():
    """The interpreter swaps `triton.language` for numpy again at every call of a device function."""
    from triton.runtime import interpreter

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(fn):
        if fn.__module__ not in scopes:
            scopes[fn.__module__] = patch(fn)
        return scopes[fn.__module__]

    def fresh_launch(self, *args, **kwargs):
        scopes.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch


def round_to_fp8_properly():
    """The interpreter's own conversion drops the mantissa's carry, so that 31.9 becomes 16."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def proper(x, source, destination, rounding):
        if (source, destination) != (tl.float32, tl.float8e4nv):
            return convert(x, source, destination, rounding)
        return torch.tensor(x).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    interpreter._convert_float = proper


def skip_unread_overflow_checks():
    """The interpreter repeats each integer operation in 64 bits, for an assertion that it then drops."""
    from triton.runtime import interpreter

    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def teach_bfloat16(monkeypatch):
    """The interpreter holds bfloat16 as uint16, and would add and multiply those."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder as Builder
    from triton.runtime.interpreter import TensorHandle

    binary, cast, dot = Builder.binary_op, Builder.cast_impl, Builder.create_dot

    def wide(x):
        is_short = x.dtype.scalar == tl.bfloat16
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if is_short else x

    def rounded(x, dtype):
        if dtype != tl.bfloat16:
            return x
        return TensorHandle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), dtype)

    taught = {
        "binary_op": lambda self, a, b, op: rounded(binary(self, wide(a), wide(b), op), a.dtype.scalar),
        "cast_impl": lambda self, x, to: (
            rounded(x, to.scalar) if to.scalar == tl.bfloat16 else cast(self, wide(x), to)
        ),
        "create_dot": lambda self, a, b, *rest: dot(self, wide(a), wide(b), *rest),
    }
    for name, function in taught.items():
        monkeypatch.setattr(Builder, name, function)
