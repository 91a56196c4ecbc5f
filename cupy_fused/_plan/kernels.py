"""What is compiled into a kernel. Most families are in the kernels.py of their own package.

A configuration's fields become the `Config` struct of its .cu file, which explains them. The
defaults are the configurations that are loaded at import.
"""

from dataclasses import dataclass, field, fields
from typing import ClassVar

from . import sources
from .arguments import ArgumentLayout
from .code import Code, definition_of

FLOATS = "Tensor<float, kAny, kAny, kOne, kPacked>"
PER_CHANNEL = "Tensor<float, kZero, kOne, kZero, kPacked>"
NO_STEPS = Code()

_NOT_IN_CONFIG = ("index", "real", "resident_blocks", "in_place", "argument_layout")


@dataclass(frozen=True)
class Enumerator:
    name: str

    def __str__(self) -> str:
        return f"k{self.name.title().replace(' ', '')}"


@dataclass(frozen=True, kw_only=True)
class Part:
    """Of a kernel: the class template of this name, with settings of its own."""


@dataclass(frozen=True, kw_only=True)
class Kernel:
    file: ClassVar[str]

    index: str = "int"
    real: str = "float"
    threads: int = 256
    resident_blocks: int = 1
    """Caps the registers, so that this many blocks fit on a multiprocessor."""
    in_place: bool = False
    """Whether it writes an array that it also reads."""
    starts_early: bool = False
    """Whether it sets up while the kernel before it ends, and then waits for that. Kernels of small
    blocks must not: those would crowd onto the first multiprocessors that become free."""
    argument_layout: ArgumentLayout | None = field(default=None, repr=False)
    """Of the launch's arguments, which the source checks against `Args`. Defaults have none."""

    @property
    def name(self) -> str:
        return self.file.removesuffix(".cu").replace("/", "_")

    @property
    def needs_hopper(self) -> bool:
        return False

    @property
    def cooperative(self) -> bool:
        return False

    @property
    def definitions(self) -> str:
        """Of the user's expressions."""
        used = (each for code in self._codes().values() for each in code.expressions())
        return "".join(map(definition_of, dict.fromkeys(used)))

    def source(self) -> str:
        return self.around(sources.text_of(self.file))

    def preamble(self) -> str:
        """Stands first, so that the user's code cannot come to depend on the kernels' names."""
        return f"using Real = {self.real};\n{self.definitions}"

    def around(self, text: str) -> str:
        """The few lines that instantiate the family's text."""
        members = "".join(
            _member(each.name, getattr(self, each.name))
            for each in fields(self)
            if each.name not in _NOT_IN_CONFIG
        )
        formulas = "".join(code.formula(_formula(name)) for name, code in self._codes().items())
        checks = self.argument_layout.checks() if self.argument_layout else ""
        return (
            f"{self.preamble()}using Index = {self.index};\n"
            f"[[maybe_unused]] constexpr bool kInPlace = {str(self.in_place).lower()};\n{text}\n"
            f"{formulas}struct Config {{\n{members}}};\n{checks}"
            'extern "C" __global__ void '
            f"__launch_bounds__({self.threads}, {self.resident_blocks})\n"
            f"{self.name}(const __grid_constant__ Args<Config> args) {{\n  run(args);\n}}\n"
        )

    def _codes(self) -> dict[str, Code]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Code)}


def _camel(name: str) -> str:
    return name.title().replace("_", "")


def _formula(name: str) -> str:
    return f"{_camel(name)}Formula"


def _member(name: str, value: object) -> str:
    """Numbers and enumerators become constants. Anything else prints as a type."""
    camel = _camel(name)
    if isinstance(value, Code):
        return f"  using {camel} = ::Steps<{_formula(name)}>;\n"
    if isinstance(value, Part):
        members = "".join(f"  {_member(*each)}" for each in vars(value).items())
        return (
            f"  struct {camel}Settings {{\n{members}  }};\n"
            f"  using {camel} = {type(value).__name__}<Config>;\n"
        )
    if not isinstance(value, int | Enumerator):
        return f"  using {camel} = {value};\n"
    literal = str(value).lower() if isinstance(value, bool) else value
    return f"  static constexpr auto k{camel} = {literal};\n"


@dataclass(frozen=True, kw_only=True)
class Copy(Kernel):
    file = "common/copy.cu"
    rank: int = 4
    element_bytes: int = 4


@dataclass(frozen=True, kw_only=True)
class ComplexSteps(Kernel):
    file = "steps/complex.cu"
    input: str = "Array<float, kPaired>"
    output: str = "Array<float, kApart>"
    operations: str = "InTurn<>"
    value: str = "Real"
    rank: int = 3
    elements: int = 4


@dataclass(frozen=True, kw_only=True)
class Gather(Kernel):
    file = "grad/gather.cu"
    input: str = FLOATS
    output: str = FLOATS
    post: Code = NO_STEPS
    aside: Code = NO_STEPS
    padding: Enumerator = Enumerator("reflect")
    across_channels: bool = False
    lanes: int = 1
    rounds: int = 1
    output_run: int = 1
    whole_patches: bool = True
    measures: bool = False
    sums: bool = False


FAMILIES: tuple[type[Kernel], ...] = (Copy, ComplexSteps, Gather)
