"""Reads cuda_src/. Headers are inlined, because CuPy's disk cache does not see included files."""

import re
from collections.abc import Iterator
from functools import cache
from os.path import normpath
from pathlib import Path

# A wheel holds the sources inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
ROOT = next(path for path in (_PACKAGE / "cuda_src", _PACKAGE.parent / "cuda_src") if path.is_dir())

_INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]\s*(//.*|/\*.*\*/\s*)?')
_COMMENT_OR_STRING = re.compile(r'//.*|"(?:\\.|[^"\\\n])*"|(?s:/\*.*?\*/)')


def read(file: str) -> str:
    return (ROOT / file).read_text(encoding="utf-8")


@cache
def text_of(file: str) -> str:
    """A file with every header that it needs, each once. Marks let reports name file and line."""
    return inlined(file, read(file)) + '#line 1 "generated"\n'


def inlined(name: str, text: str, folder: Path | None = None) -> str:
    """Headers are sought in `folder`, and then in cuda_src/. Others are left to the compiler."""
    seen: set[Path] = set()

    def expand(name: str, text: str, folder: Path | None) -> Iterator[str]:
        yield f'#line 1 "{name}"'
        commented = _lines_in_comments(text)
        for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
            included = None if number in commented else _INCLUDE.fullmatch(line)
            path = _found(included[1], folder) if included else None
            if included and path and path not in seen:
                seen.add(path)
                if path.is_relative_to(ROOT):
                    header = path.relative_to(ROOT).as_posix()
                    yield from expand(header, read(header), None)
                else:
                    yield from expand(included[1], path.read_text(encoding="utf-8"), path.parent)
                yield f'#line {number + 1} "{name}"'
            else:
                yield "" if path or line.strip() == "#pragma once" else line

    return "\n".join([*expand(name, text, folder), ""])


def _lines_in_comments(text: str) -> set[int]:
    """The numbers of those that start within a block comment."""
    numbers: set[int] = set()
    for found in _COMMENT_OR_STRING.finditer(text):
        if more := found[0].count("\n"):
            first = text.count("\n", 0, found.start()) + 2
            numbers.update(range(first, first + more))
    return numbers


def _found(header: str, folder: Path | None) -> Path | None:
    paths = (each / header for each in (folder, ROOT) if each)
    return next((Path(normpath(path)) for path in paths if path.is_file()), None)
