"""The expressions of `Elementwise` steps as CUDA source: the only user text that is compiled."""

from .._problem.ops import Expression
from .kernels import Kernel

# NVRTC has no math.h, and users of cupy.ElementwiseKernel count on M_PI.
_DEFINITION = """
#ifndef M_PI
#define M_PI 3.14159265358979323846
#endif
struct {name} {{
  using T = Real;
  static __device__ T of({parameters}) {{ return (
#line 1 "expression"
{text}
  ); }}
}};
#line 1 "kernel.cu"
"""


class Expressions:
    """Those of one plan."""

    def __init__(self) -> None:
        self._names: dict[Expression, str] = {}

    def step_type(self, expression: Expression) -> str:
        name = self._names.setdefault(expression, f"Expression{len(self._names)}_")
        steps_back = map(str, range(len(expression.names), 0, -1))
        return f"Evaluate<{', '.join([name, *steps_back])}>"

    def definitions_for(self, kernel: Kernel) -> str:
        return "".join(
            _DEFINITION.format(
                name=name,
                parameters=", ".join(f"const T {each}" for each in ("x", *expression.names)),
                text=expression.text,
            )
            for expression, name in self._names.items()
            if name in repr(kernel)
        )
