"""The guards that Dynamo lacks. They are added while it hands a graph to its backend."""

import os
from types import FunctionType
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource, TypeSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import UserDefinedObjectVariable


def complete_guards() -> None:
    tracer = InstructionTranslator.current_tx()
    _guard_classes(tracer.output)
    _guard_environment(tracer)


def _guard_classes(output: Any) -> None:
    """Dynamo guards an object's class, but neither its methods nor what it inherits."""
    codes = output.tracing_context.traced_code
    traced, names = set(map(id, codes)), {name for code in codes for name in code.co_names}
    variables = output.side_effects.id_to_variable.values()
    objects = [each for each in variables if isinstance(each, UserDefinedObjectVariable)]
    kinds = {source: type(each.value) for each in objects if (source := _class_source(each))}
    _drop_repeated_guards(output.guards, kinds)
    for kind, source in {kind: source for source, kind in kinds.items()}.items():
        members = {name: each for base in kind.__mro__[::-1] for name, each in vars(base).items()}
        for name, member in members.items():
            function = member.__func__ if type(member) is classmethod else member
            found = AttrSource(source, name)
            if type(function) is FunctionType and id(function.__code__) in traced:
                install_guard(AttrSource(found, "__code__").make_guard(GuardBuilder.ID_MATCH))
            elif (
                type(member) in (bool, int, float, str) and name in names and name not in vars(kind)
            ):
                install_guard(found.make_guard(GuardBuilder.CONSTANT_MATCH))


def _drop_repeated_guards(guards: Any, kinds: dict[Any, type]) -> None:
    """Dynamo checks the insides of a class anew for each instance, in a fifth of its time."""
    seen = set()
    for guard in list(guards):
        source = guard.originating_source
        while source is not None and type(source) is not TypeSource:
            source = getattr(source, "base", None)
        if source is not None and source in kinds:
            settings = getattr(guard.create_fn, "keywords", None)
            rest = guard.name.replace(source.name, "")
            key = kinds[source], rest, guard.create_fn_name(), repr(settings)
            if key in seen:
                guards.inner.discard(guard)
            seen.add(key)


def _class_source(variable: Any) -> Any:
    """An object that the frame makes has no source of its own."""
    if hasattr(variable.mutation_type, "cls_source"):
        return variable.mutation_type.cls_source
    return variable.source and TypeSource(variable.source)


def _guard_environment(tracer: Any) -> None:
    """Dynamo misses `os.getenv`, and variables that are not set yet."""
    codes = tracer.output.tracing_context.traced_code
    readers = [code for code in codes if {"environ", "getenv"} & {*code.co_names}]
    if not readers:
        return
    table = AttrSource(AttrSource(tracer.import_source("os"), "environ"), "_data")
    install_guard(table.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    for name in {each for code in readers for each in code.co_consts if isinstance(each, str)}:
        if name in os.environ:
            entry = DictGetItemSource(table, os.environ.encodekey(name))
            install_guard(entry.make_guard(GuardBuilder.CONSTANT_MATCH))
