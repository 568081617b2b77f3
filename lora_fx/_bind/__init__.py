"""The engine as a module, for code that wants an `nn.Module`."""

from . import unbind  # noqa: F401  # answers a hook of `lx.merge`
