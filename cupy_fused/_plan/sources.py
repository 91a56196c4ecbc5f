"""Reads cuda_src/. Headers are inlined, because CuPy's disk cache does not see included files."""

import re
from functools import cache
from pathlib import Path

# A wheel holds the sources inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
ROOT = next(path for path in (_PACKAGE / "cuda_src", _PACKAGE.parent / "cuda_src") if path.is_dir())

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@cache
def text_of(file: str) -> str:
    """A file with every header that it needs, each once."""
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (ROOT / name).read_text(encoding="utf-8").replace("#pragma once\n", "")
        return _INCLUDE.sub(lambda match: expand(match[1]), text)

    return expand(file)
