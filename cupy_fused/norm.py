"""Layer, RMS, group, batch and instance normalisation.

Arguments and defaults are those of `torch.nn.functional`. `pre` are steps applied to `x`, `post`
steps applied to the result, and `out` a writable view for the result, which may be `x` itself.
"""

from collections.abc import Sequence
from typing import Any

from ._call.checks import Checker
from ._call.entry import call
from .steps import BatchNorm, GroupNorm, Steps


def layer_norm(
    x: Any,
    /,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    pre: Steps = (),
    post: Steps = (),
    out: Any = None,
) -> Any:
    """Normalises over the last axes, whose sizes are `normalized_shape`.

    `weight` and `bias` have that shape too.

    Example:
        >>> cf.layer_norm(np.array([[1.0, 3.0], [10.0, 0.0]]), 2, eps=0)
        array([[-1.,  1.],
               [ 1., -1.]])
    """
    return call(_row_norm, (x, out, pre, post, normalized_shape, weight, bias, eps, True))


def rms_norm(
    x: Any,
    /,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    eps: float | None = None,
    *,
    pre: Steps = (),
    post: Steps = (),
    out: Any = None,
) -> Any:
    """Divides by the root mean square over the last axes, whose sizes are `normalized_shape`.

    `weight` has that shape too. The default `eps` is PyTorch's: the machine epsilon of float64 for
    float64, else of float32.

    Example:
        >>> cf.rms_norm(np.array([[1.0, -7.0]]), 2, eps=0)
        array([[ 0.2, -1.4]])
    """
    return call(_row_norm, (x, out, pre, post, normalized_shape, weight, None, eps, False))


def group_norm(
    x: Any,
    /,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    pre: Steps = (),
    post: Steps = (),
    out: Any = None,
) -> Any:
    """Normalises each group of channels of each sample of `x`, `(batch, channels, ...)`.

    `weight` and `bias` have one value per channel.

    Example:
        >>> x, w, b = np.ones((2, 64, 8, 8)), np.ones(64), np.zeros(64)
        >>> cf.group_norm(x, 32, w, b, post="silu").shape
        (2, 64, 8, 8)
    """
    return call(_group_norm, (x, out, pre, post, GroupNorm(num_groups, weight, bias, eps=eps)))


def batch_norm(
    x: Any,
    /,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    pre: Steps = (),
    post: Steps = (),
    out: Any = None,
) -> Any:
    """Normalises each channel of `x`, `(batch, channels, ...)`, by the running statistics.

    With `training` it uses the batch's own, and moves the running ones toward them in place
    (unbiased variance); they may then be None. The other arrays have one value per channel.

    Example:
        >>> x, mean, var = np.array([[1.0], [3.0]]), np.zeros(1), np.ones(1)
        >>> cf.batch_norm(x, mean, var, training=True, eps=0, post="relu").ravel(), mean
        (array([0., 1.]), array([0.2]))
    """
    norm = BatchNorm(
        running_mean, running_var, weight, bias, training=training, momentum=momentum, eps=eps
    )
    return call(_channel_norm, (x, out, pre, post, "batch_norm", norm))


def instance_norm(
    x: Any,
    /,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    pre: Steps = (),
    post: Steps = (),
    out: Any = None,
) -> Any:
    """Normalises each channel of each sample of `x`, `(batch, channels, ...)`.

    Running statistics, if given, move toward the batch's average in place. Without
    `use_input_stats` they do the normalising instead. The other arrays have one value per channel.

    Example:
        >>> cf.instance_norm(np.array([[[1.0, 3.0]]]), eps=0, post="leaky_relu")
        array([[[-0.01,  1.  ]]])
    """
    statistics = running_mean, running_var
    norm = BatchNorm(
        *statistics, weight, bias, training=use_input_stats, momentum=momentum, eps=eps
    )
    return call(_channel_norm, (x, out, pre, post, "instance_norm", norm))


def _row_norm(
    checker: Checker,
    pre: Steps,
    post: Steps,
    shape: Any,
    weight: Any,
    bias: Any,
    eps: Any,
    centred: bool,
) -> None:
    checker.steps("pre", pre)
    checker.row_norm(shape, weight, bias, eps, centred)
    checker.steps("post", post)


def _group_norm(checker: Checker, pre: Steps, post: Steps, norm: GroupNorm) -> None:
    checker.steps("pre", pre)
    checker.group_norm("group_norm", norm)
    checker.steps("post", post)


def _channel_norm(checker: Checker, pre: Steps, post: Steps, name: str, norm: BatchNorm) -> None:
    checker.steps("pre", pre)
    checker.channel_norm(name, norm, pooled=name == "batch_norm")
    checker.steps("post", post)
