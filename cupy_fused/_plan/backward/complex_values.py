"""The gradients of a call's complex part.

As in PyTorch, a complex array's holds those of its two parts. So the way back through a product
multiplies by the conjugate, and that through a convolution is the one through its real form.
"""

from collections.abc import Sequence
from math import prod

from ..._problem.values import Argument, Nodes, leaves
from .. import complex_steps
from ..adjoint import input_gradient
from ..builder import Builder
from ..complex_conv import RealConvolution, in_channels, place_of_convolution, room_for_parts
from ..complex_parts import Parts
from ..complex_steps import Arithmetic
from ..slots import Slots
from ..views import CHANNELS_SECOND, View
from . import sums
from .weights import weight_gradient


class ComplexBackward:
    def __init__(self, builder: Builder, slots: Slots, targets: dict[int, int]) -> None:
        self._builder, self._slots, self._targets = builder, slots, targets

    def go_back(
        self,
        parts: Sequence[Nodes],
        x: View,
        upstream: View,
        target: View | None,
        terms: Sequence[View],
    ) -> None:
        """Writes the gradients of the sections' arrays, and to `target` that of `x`."""
        builder, gradient = self._builder, Parts.of(upstream)
        last = [Arithmetic(False, Parts.of(each)) for each in terms]
        at = place_of_convolution(parts)
        if at is not None:
            parts, section, post = parts[:at], parts[at], parts[at + 1 :]
            convolution = RealConvolution(builder, self._slots, section, x, self._steps(parts, x))
            # Only a factor's gradient needs the value.
            pairs = zip(post, self._steps(post, upstream), strict=True)
            needed = any(step.multiplies and self._wanted(part) for part, step in pairs)
            value = convolution.result(upstream) if needed else gradient
            factors = self._through_steps(post, value, gradient)
            goes_on = 0 not in x.shape and (target is not None or any(map(self._wanted, parts)))
            weight = self._wanted(section) if 0 not in x.shape else None
            if not goes_on and not weight:
                return
            result = in_channels(builder, upstream, factors)
            if weight:
                self._of_weight(convolution, result, self._slots.views[self._targets[weight.slot]])
            if not goes_on:
                return
            if target and not parts and not last and (direct := _as_input(convolution, target)):
                input_gradient(builder, convolution.op, result, convolution.matrix, direct)
                return
            gradient = self._of_input(convolution, result, x)
        factors = self._through_steps(parts, Parts.of(x), gradient)
        if target:
            complex_steps.launch(builder, gradient, [*factors, *last], Parts.of(target))

    def _through_steps(self, parts: Sequence[Nodes], x: Parts, gradient: Parts) -> list[Arithmetic]:
        """Returns the steps from the gradient after the sections to that before them."""
        steps = self._steps(parts, x.real)
        factors: list[Arithmetic] = []
        for at in reversed(range(len(steps))):
            if array := self._wanted(parts[at]):
                own = [*factors]
                if steps[at].multiplies:
                    own.append(Arithmetic(True, self._after(x, steps[:at]).conjugate()))
                self._add_up(gradient, own, array)
            if steps[at].multiplies:
                factors.append(steps[at].conjugate())
        return factors

    def _add_up(self, gradient: Parts, steps: Sequence[Arithmetic], array: Argument) -> None:
        shape = gradient.real.shape
        view = self._slots.view(self._targets[array.slot], shape, array.first_axis)
        target = Parts.of(view)
        if view.distinct == prod(shape):
            complex_steps.launch(self._builder, gradient, steps, target)
            return
        terms = self._after(gradient, steps, complex_result=target.is_complex)
        complex_steps.widen_index(self._builder, terms.views())
        for part, total in zip(terms.views(), target.views(), strict=False):
            sums.add_up(self._builder, part, total)

    def _of_weight(self, convolution: RealConvolution, gradient: View, target: View) -> None:
        builder, matrix = self._builder, convolution.new_matrix()
        weight_gradient(builder, convolution.op, convolution.x, [], gradient, matrix, matrix.dtype)
        first, *others = convolution.columns(matrix)
        steps = [Arithmetic(False, column) for column in others]
        complex_steps.launch(builder, first, steps, Parts.of(target))

    def _of_input(self, convolution: RealConvolution, gradient: View, x: View) -> Parts:
        builder, is_complex = self._builder, convolution.has_complex_input
        if is_complex:
            found = room_for_parts(builder, x.shape, x)
        else:
            found = builder.dense(x.shape, builder.real_type)
        input_gradient(builder, convolution.op, gradient, convolution.matrix, found)
        return Parts.in_channels(found) if is_complex else Parts(found)

    def _after(self, x: Parts, steps: Sequence[Arithmetic], complex_result: bool = False) -> Parts:
        if not steps and (x.is_complex or not complex_result):
            return x
        result = complex_steps.temporary(self._builder, x.real.shape)
        complex_steps.launch(self._builder, x, steps, result)
        return result

    def _steps(self, parts: Sequence[Nodes], value: View) -> list[Arithmetic]:
        return [Arithmetic.of(self._slots, part, value.shape) for part in parts]

    def _wanted(self, section: Nodes) -> Argument | None:
        return next((a for a in leaves(section, Argument) if a.slot in self._targets), None)


def _as_input(convolution: RealConvolution, target: View) -> View | None:
    """The target as the real convolution's input, if its kernels can write there."""
    view = Parts.of(target).as_channels() if convolution.has_complex_input else target
    return view if view and view.fold(CHANNELS_SECOND) else None
