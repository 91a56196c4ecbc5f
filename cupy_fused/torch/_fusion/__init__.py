"""`fuse(model)`: a copy of the module tree, whose forwards Dynamo captures for the rewriter."""

from typing import TypeVar

from torch import nn

from .copying import copy_tree, is_sealed
from .forwards import install, update_sharing
from .report import fusion_report
from .sharing import Sharing

__all__ = ["fuse", "fusion_report"]

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model, *, replay: bool = False) -> Model:
    """Returns a model in which each convolution and norm, with the work around it, is one call.

    The result has the class, attributes and `state_dict` keys of `model`, and shares its parameters
    and buffers. `model` is left as it is. Whatever cannot be fused with the same meaning runs as it
    was written; `fusion_report` says which parts, and why.

    With `replay`, calls that record no gradients are replayed from CUDA graphs.

    Example:
        `model = fuse(torchvision.models.resnet50().cuda())`
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not isinstance(replay, bool):
        raise TypeError(f"replay must be True or False, got {replay!r}")
    if is_sealed(model):
        raise TypeError(
            f"model is a {type(model).__name__}, which cannot be rewritten; "
            "fuse the plain module, and script, compile or wrap the result"
        )
    pairs = copy_tree(model)
    fused, sharing = pairs[0][1], Sharing(pairs)
    for _, module in pairs:
        install(module, replay, sharing, is_root=module is fused)
    fused.register_state_dict_pre_hook(update_sharing)
    fused.register_load_state_dict_post_hook(update_sharing)
    return fused
