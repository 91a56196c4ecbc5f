"""The forwards that `fuse` gives to the modules of its copy."""

import inspect
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from .. import _layers as layers
from .kinds import BLOCKS, Forward, has_global_hooks, has_own_forward, holds_layers, is_layer
from .program import Pattern, Program, compile_forward

# A module that needs more, such as one with a rate that changes every step, runs as written.
MOST_PROGRAMS = 8


class LayerForward(Forward):
    """A convolution or norm that is called on its own."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self.module
        if args and layers.accepts(layer, args[0]):
            if len(args) == 1 and not kwargs:
                return layers.apply(layer, args[0])
            if isinstance(layer, layers.CONVOLUTIONS) and layer.transposed:
                return layers.convolve_to_size(layer, *args, **kwargs)
        return type(layer).forward(layer, *args, **kwargs)


class TracedForward(Forward):
    """Runs the program that fits the arguments and the state of the modules."""

    def __init__(self, module: nn.Module, programs: tuple[Program, ...] = ()) -> None:
        super().__init__(module)
        self.programs = programs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        kinds = tuple([_kind(value) for value in values])
        if object not in kinds and not has_global_hooks():
            program, modules = self.find((kinds, tuple(kwargs)))
            if program is not None and program.function is not None:
                variables = [value for value in values if not _is_fixed(value)]
                return program.function(None, modules, program.chains, *variables)
        return type(self.module).forward(self.module, *args, **kwargs)

    def find(self, pattern: Pattern) -> tuple[Program | None, list[Any] | None]:
        for program in self.programs:
            if program.pattern == pattern:
                modules = program.guard.resolve(self.module)
                if modules is None:
                    continue
                # A guard that fails may take as long as one that holds.
                if program is not self.programs[0] and not torch.compiler.is_compiling():
                    self.programs = (program, *(p for p in self.programs if p is not program))
                return program, modules
        if torch.compiler.is_compiling() or len(self.programs) >= MOST_PROGRAMS:
            return None, None
        program = compile_forward(self.module, pattern)
        self.programs = (program, *self.programs)
        modules = program.guard.resolve(self.module)
        return (None, None) if modules is None else (program, modules)

    def current(self) -> Program | None:
        """For the newest kind of call so far, or else for a tensor as each required argument."""
        if self.programs:
            return self.find(self.programs[0].pattern)[0]
        parameters = self.__signature__.parameters.values()
        positional = [p for p in parameters if p.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
        required = sum(p.default is p.empty for p in positional)
        return self.find(((Tensor,) * max(required, 1), ()))[0]

    def __deepcopy__(self, memo: dict[int, Any]) -> "TracedForward":
        return TracedForward(deepcopy(self.module, memo), self.programs)

    def __reduce__(self) -> tuple[Any, ...]:
        return TracedForward, (self.module,)


def install(module: nn.Module) -> None:
    if has_own_forward(module) or type(module) in BLOCKS:
        return
    if is_layer(module):
        vars(module)["forward"] = LayerForward(module)
    elif isinstance(module, layers.LAYERS) or type(module).forward is nn.Module.forward:
        return
    elif holds_layers(module):
        vars(module)["forward"] = TracedForward(module)


def prepare(module: nn.Module) -> None:
    """Traces the outermost forwards that can be traced."""
    for _ in walk(module):
        pass


def walk(
    module: nn.Module, path: str = "", seen: set[int] | None = None
) -> Iterator[tuple[str, nn.Module, Program | None]]:
    """The modules that are called rather than looked into, each with its program if it has one."""
    seen = set() if seen is None else seen
    if id(module) in seen:
        return
    seen.add(id(module))
    forward = vars(module).get("forward")
    program = forward.current() if isinstance(forward, TracedForward) else None
    yield path, module, program
    if type(module) in BLOCKS:
        return
    called = list(module.named_children())
    if program is not None and program.function is not None:
        called = [(name, module.get_submodule(name)) for name, _ in program.summary.others]
    for name, child in called:
        yield from walk(child, f"{path}.{name}".lstrip("."), seen)


def _is_fixed(value: object) -> bool:
    return value is None or type(value) is bool or type(value) is str


def _kind(value: object) -> Any:
    """`object` stands for an argument that cannot be traced."""
    if _is_fixed(value):
        return value
    if type(value) is int or type(value) is float:
        return type(value)
    return Tensor if type(value) is Tensor or type(value) is nn.Parameter else object
