"""`fuse(model)`: a copy of the module tree whose forwards are replaced.

A forward is traced (`tracing`, watched by `purity`), its graph is cut into chains (`matching`,
`effects`), and the result is a `program` of `chains` that runs while its `guard` holds. In
inference a chain `repeats` its job.
"""

from typing import TypeVar

from torch import nn

from .copying import copy_tree
from .forwards import install, prepare
from .kinds import is_sealed
from .report import fusion_report

__all__ = ["fuse", "fusion_report"]

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model) -> Model:
    """Returns a model in which each convolution and norm, with the steps next to it, is one call.

    The result has the class, attributes and `state_dict` keys of `model`, and shares its parameters
    and buffers. `model` is left as it is. Whatever cannot be fused with the same meaning runs as it
    was written; `fusion_report` says which parts, and why.

    Example:
        `model = fuse(torchvision.models.resnet50().cuda())`
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if is_sealed(model):
        raise TypeError(
            f"model is a {type(model).__name__}, which cannot be rewritten; "
            "fuse the plain module, and script, compile or wrap the result"
        )
    fused, modules = copy_tree(model)
    for module in modules:
        install(module)

    # Both modes are traced now, because nothing can be traced from inside torch.compile.
    modes = [module.training for module in modules]
    for flags in ([False] * len(modules), [True] * len(modules), modes):
        for module, flag in zip(modules, flags, strict=True):
            module.training = flag
        prepare(fused)
    return fused
