"""Triton's interpreter, which runs kernels on CPU tensors, made as strict as a GPU would be."""

import functools

import numpy as np
import torch


def interpret(monkeypatch):
    _redirect_launches(monkeypatch)
    _mend_bf16(monkeypatch)
    _watch_memory(monkeypatch)


def _redirect_launches(monkeypatch):
    """What TRITON_INTERPRET=1 does if it is set before Triton is imported, which torch may do."""
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.jit import JITFunction

    twin = functools.cache(interpreter.InterpretedFunction)

    def run(self, *args, **kwargs):
        # Once for the launch. The interpreter would spend most of its time doing it for each call.
        patches = interpreter._patch_lang(tl.max.fn)
        try:
            twin(self.fn).run(*args, **kwargs)
        finally:
            patches.restore()

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)  # Triton 3.6 takes `int` of an array, which numpy 2.4 refuses
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
    # These checks only assert in debug mode, and they double the time.
    options = interpreter.InterpreterOptions(sanitize_overflow=False)
    monkeypatch.setattr(interpreter.interpreter_builder, "options", options)
    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(JITFunction, "__call__", lambda f, *a, **k: twin(f.fn).rewrite()(*a, **k))


def _mend_bf16(monkeypatch):
    """numpy has no bf16. The interpreter keeps its bits as integers, and `dot` multiplies those."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    dot, cast = builder.create_dot, builder.cast_impl

    def rounded(self, value, to):  # the interpreter's own cast truncates
        if to.scalar == tl.bfloat16 and value.dtype.scalar == tl.float32:
            bits = torch.tensor(value.data).bfloat16().view(torch.uint16)
            return handle(bits.numpy(), tl.bfloat16)
        if to.scalar == tl.float32 and value.dtype.scalar == tl.bfloat16:
            return handle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        return cast(self, value, to)

    def wide_dot(self, a, b, *rest):
        assert a.dtype == b.dtype
        return dot(self, rounded(self, a, tl.float32), rounded(self, b, tl.float32), *rest)

    monkeypatch.setattr(builder, "cast_impl", rounded)
    monkeypatch.setattr(builder, "create_dot", wide_dot)


def _watch_memory(monkeypatch):
    """The interpreter runs programs in turn and reads anywhere, so it hides races and overruns.

    Here a launch may read only its inputs' memory, and must write each value of one output once.
    """
    from triton.runtime import interpreter

    builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
    load, store, start = builder.create_masked_load, builder.create_masked_store, executor.__call__
    read, written = [], []

    def noting(method, addresses, position):
        def noted(self, pointers, *args, **kwargs):
            mask = np.broadcast_to(args[position].data, pointers.data.shape)
            addresses.append(pointers.data[mask.astype(bool)].astype(np.int64))
            return method(self, pointers, *args, **kwargs)

        return noted

    def watched(self, *args, **kwargs):
        read.clear()
        written.clear()
        with np.errstate(all="ignore"):
            start(self, *args, **kwargs)
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        stores = np.sort(np.concatenate(written))
        (output,) = [t for t in tensors if t.data_ptr() == stores[0]]
        assert np.array_equal(stores, _addresses(output)), "a value was written twice, or never"
        inputs = np.concatenate([_addresses(t) for t in tensors if t is not output])
        assert np.isin(np.concatenate(read), inputs).all(), "a read outside the inputs"

    monkeypatch.setattr(builder, "create_masked_load", noting(load, read, 0))
    monkeypatch.setattr(builder, "create_masked_store", noting(store, written, 1))
    monkeypatch.setattr(executor, "__call__", watched)


def _addresses(tensor):
    steps = [np.arange(n) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return np.sort(tensor.data_ptr() + np.ravel(sum(np.ix_(*steps))) * tensor.itemsize)
