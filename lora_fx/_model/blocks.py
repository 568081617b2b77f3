"""`lx.compile_blocks`: compile a deep or sharded model one block at a time."""

from torch import nn

from .._errors import TargetError
from .._torch.constant import with_own_code
from .._torch.modules import call_module, compile_in_place
from .targets import Targets, matching
from .tree import Modules, is_under_any, walk


def compile_blocks(model: nn.Module, blocks: Targets | None = None, **options: object) -> list[str]:
    """Compile a model one repeated block at a time. Then call `lx.functional(model)` uncompiled.

    Blocks that are alike share their graphs, so compile time stops growing with depth.

    Args:
        model: It is changed, just as `Module.compile` changes a module.
        blocks: The modules to compile, named as `lx.init`'s targets are. By default they are the
            members of the outermost `ModuleList`s that repeat one class.
        **options: Passed to `torch.compile`.

    Returns:
        The paths of the blocks.

    Example:
        >>> model = nn.Sequential(*[nn.Sequential(nn.Linear(4, 4)) for _ in range(2)])
        >>> lx.compile_blocks(model, fullgraph=True)
        ['0', '1']
    """
    modules = dict(walk(model))
    paths = _repeated(modules) if blocks is None else matching(modules, blocks, "blocks")
    if not paths:
        raise TargetError("found no list of repeated blocks: name them, as in blocks=['encoder']")
    call = with_own_code(call_module, "block")
    for path in paths:
        compile_in_place(modules[path], call, options)
    return paths


def _repeated(modules: Modules) -> list[str]:
    members: dict[str, list[str]] = {}
    for path in filter(None, modules):
        members.setdefault(path.rpartition(".")[0], []).append(path)
    found: list[str] = []
    for path, children in members.items():
        is_list = isinstance(modules[path], (nn.ModuleList, nn.Sequential))
        alike = len({type(modules[child]).__name__ for child in children}) == 1
        if is_list and alike and children[0] in members and not is_under_any(path, set(found)):
            found += children
    return found
