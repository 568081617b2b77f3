"""Fake CUDA devices. The `fake` fixture lets a test make tensors on them."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

CPU, FIRST, SECOND = map(torch.device, ("cpu", "cuda:0", "cuda:1"))


class WithoutDriver(TorchFunctionMode):
    """Three methods switch to their tensor's device, which a CPU build of torch cannot do."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__:
            x, index = args
            view = torch.empty_strided(x.shape, x.stride())[index]
            return x.as_strided(
                view.shape, view.stride(), x.storage_offset() + view.storage_offset()
            )
        if func is torch.Tensor.contiguous and not args[0].is_contiguous():
            return args[0].clone(memory_format=torch.contiguous_format)
        if func == torch.Tensor.data.__set__:  # a fake tensor would keep its device
            args[0].fake_device = args[1].device
        func = torch.ops.aten.copy_.default if func is torch.Tensor.copy_ else func
        return func(*args, **kwargs or {})


class Traffic(TorchDispatchMode):
    """Counts the copies between devices, and notes the dtypes that are made on a GPU."""

    def __init__(self):
        super().__init__()
        self.copies, self.dtypes = 0, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [t for t in pytree.tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
        self.copies += len({t.device for t in tensors}) > 1
        self.dtypes |= {t.dtype for t in tensors if t.device != CPU}
        return result
