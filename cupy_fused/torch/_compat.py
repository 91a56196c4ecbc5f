"""Every private name of torch that the adapter and the modules use."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _functorch
from torch._library import simple_registry
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

is_functorch_active = torch._C._are_functorch_transforms_active
is_functorch_wrapped = _functorch.is_functorch_wrapped_tensor
is_legacy_batched = _functorch.is_legacy_batchedtensor
is_jit_tracing = torch._C._is_tracing

# The public ways to these switches cost a call a tenth of its time.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_cudnn_enabled = torch._C._get_cudnn_enabled
is_mkldnn_enabled = torch._C._get_mkldnn_enabled
fp32_precision = torch._C._get_fp32_precision_getter

select_conv_backend = torch._C._select_conv_backend
conv_memory_format = torch._C._conv_determine_backend_memory_format
select_batch_norm_backend = torch._C._select_batch_norm_backend

# Unlike `torch.compiler.disable`, this leaves importing Dynamo and SymPy to the first call.
disable_dynamo = torch._disable_dynamo

# Not in all versions of PyTorch.
AUTOCAST_WIDENS_RMS_NORM = torch._C._dispatch_has_kernel_for_dispatch_key(
    "aten::rms_norm", "AutocastCUDA"
)


def current_stream(device: int) -> int:
    """The call that torch.compile's own code makes. The public one takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def register_fake(name: str, shapes: Callable[..., Any], library: torch.library.Library) -> None:
    source = shapes.__code__.co_filename
    simple_registry.singleton.find(name).fake_impl.register(shapes, source, library)


def teach_counters(formulas: dict[Any, Callable[..., int]]) -> None:
    """Tells each running `FlopCounterMode`. Registering for all would import Triton."""
    for mode in _get_current_dispatch_mode_stack():
        if (known := getattr(getattr(mode, "counter", None), "flop_registry", None)) is not None:
            for op, formula in formulas.items():
                known.setdefault(op.overloadpacket, formula)


def own_parameters(module: torch.nn.Module) -> Any:
    """As they are stored: None where one is absent, and with no parametrization run."""
    return module._parameters.values()


def own_modules(module: torch.nn.Module) -> Any:
    return module._modules.values()


def output_padding(layer: Any, x: torch.Tensor, output_size: list[int] | None) -> Any:
    geometry = layer.stride, layer.padding, layer.kernel_size, len(layer.kernel_size)
    return layer._output_padding(x, output_size, *geometry, layer.dilation)
