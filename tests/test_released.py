"""Programs written for the release, and the files that they saved, keep working."""

import inspect
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import cupy_fused

RELEASED = Path(__file__).parent / "released"
SIGNATURES = json.loads((RELEASED / "signatures.json").read_text("utf-8"))


def python(*arguments):
    """What a fresh process prints, with this very package."""
    paths = [str(Path(cupy_fused.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_released_call_still_binds(name):
    present = dict(inspect.signature(pkgutil.resolve_name(name)).parameters)
    places = list(present)
    for place, (key, kind, *default) in enumerate(SIGNATURES[name]):
        parameter = present.pop(key)
        widened = kind in ("POSITIONAL_ONLY", "KEYWORD_ONLY")
        assert parameter.kind.name in (kind, "POSITIONAL_OR_KEYWORD" if widened else kind), key
        assert not kind.startswith("POSITIONAL") or places[place] == key
        assert default in ([], [repr(parameter.default)]), key
    for added in present.values():
        assert added.default is not added.empty or added.kind.name.startswith("VAR"), added


@pytest.mark.parametrize(
    ("kind", "count", "need_a_gpu"),
    [("steps", 23, 1), ("modules", 14, 0), ("state_dicts", 14, 0), ("programs", 6, 1)],
)
def test_saved_files_load_in_a_fresh_process(public_path, kind, count, need_a_gpu):
    checked = python(RELEASED / "load.py", kind).splitlines()
    assert len(checked) == count + need_a_gpu * (public_path.place == "gpu")


def test_plain_calls_import_no_compiler(numpy_unless_asked):
    script = """
import sys, torch, cupy_fused as cf
before = set(sys.modules)
cf.layer_norm(torch.ones(2, 3, requires_grad=True), 3)
print(sorted({"sympy", "torch._dynamo", "cupy.testing"} & (set(sys.modules) - before)))
"""
    assert python("-c", script) == "[]\n"


def test_the_package_needs_no_torch_jit(numpy_unless_asked):
    script = """
import torch, torch._dynamo  # Dynamo itself needs them.
for name in [name for name in vars(torch.jit) if name[0] != "_" and name != "is_scripting"]:
    delattr(torch.jit, name)  # PyTorch itself still needs the others.
import cupy_fused.torch as cft
model = torch.nn.Sequential(cft.Conv1d(2, 2, 1), torch.nn.ReLU()).double()
x = torch.randn(3, 2, 5, dtype=torch.float64)
expected = torch.conv1d(x, model[0].weight, model[0].bias).relu()
print([torch.allclose(each, expected) for each in (model(x), cft.fuse(model)[0](x).relu())])
"""
    assert python("-c", script) == "[True, True]\n"
