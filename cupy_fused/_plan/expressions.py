"""The expressions of `Elementwise` steps as CUDA source: the only user text that is compiled."""

import re

from .._problem.ops import Expression
from .chains import Step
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

# Divisions, and calls of anything but casts, intrinsics and the functions that do not branch.
_STRAIGHT = r"T|float|(?:f?(?:abs|min|max)|exp2?|log2?|tanh|erf|rsqrt|floor|ceil|rint|fma)f?"
_CALL = re.compile(rf"/|\b(?!__|(?:{_STRAIGHT})\b)\w+\s*\(")


class Expressions:
    """Those of one plan."""

    def __init__(self) -> None:
        self._names: dict[Expression, str] = {}

    def step(self, expression: Expression) -> Step:
        name = self._names.setdefault(expression, f"Expression{len(self._names)}_")
        steps_back = map(str, range(len(expression.names), 0, -1))
        calls = len(set(_CALL.findall(expression.text)))
        return Step(f"Evaluate<{', '.join([name, *steps_back])}>", calls=calls)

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
