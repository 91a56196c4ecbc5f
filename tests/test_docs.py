"""Runs the Python code of the README, the manual and the docstrings."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import vision

import cupy_fused as cf

ROOT = Path(__file__).parents[1]
NEEDS_A_GPU = re.compile(r"\.cuda\(\)|\"cuda\"|^import cupy$", re.MULTILINE)
OPTIONAL = re.compile(r"^(?:import|from) (dask|dask_cuda|scipy|torchvision)\b", re.MULTILINE)
PUBLIC = [getattr(module, name) for module in (cf, cf.grad) for name in module.__all__]
FILTERS = [getattr(module, name) for module in (cf.ndimage, cf.signal) for name in module.__all__]
PUBLIC += [each for each in FILTERS if ">>>" in each.__doc__]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=lambda page: page.name)
def test_code_of_a_page(public_path, page, tmp_path, monkeypatch):
    """Its blocks share their names, and assert what the text claims."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks_of(page):
        code = compile(block, str(page), "exec")
        if public_path.place == "gpu" or not NEEDS_A_GPU.search(block):
            for package in OPTIONAL.findall(block):
                (vision.package if package == "torchvision" else pytest.importorskip)(package)
            exec(code, names)


@pytest.mark.parametrize(
    "public",
    [each for each in PUBLIC if inspect.isfunction(each) or ">>>" in each.__doc__],
    ids=lambda each: each.__name__,
)
def test_example_in_a_docstring(public, monkeypatch):
    monkeypatch.setenv("CUPY_FUSED_DEVICE", "cpu")
    names = {"np": np, "cf": cf}
    test = doctest.DocTestParser().get_doctest(public.__doc__, names, public.__name__, None, None)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert attempted and not failed


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []
