"""Files and folders, read as one string of UTF-8 bytes."""

import dataclasses
import fnmatch
import os
import platform
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import charset_normalizer

# What editors save. Given every code page, the detector takes Windows-1252 for its neighbours.
# ASCII must be listed for valid UTF-8 to be preferred.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]

_OTHER_PROJECTS = ("site-packages", "dist-packages")
_TESTS = ("test", "tests", "idle_test")
_GENERATED = ("__pycache__", "config-*", "encodings", "_sysconfig*", "entities.py", "stringprep.py")


@dataclasses.dataclass(frozen=True)
class Corpus:
    name: str
    text: bytes
    files: int
    skipped: int
    """Entries of folders that are hidden or are not text. A hidden folder counts once."""


def read_text(path: Path) -> str | None:
    """The file's text with Unix line ends, or `None` if it is binary or damaged."""
    # One long sample: the default few short ones misjudge source code, which is dense in symbols.
    match = charset_normalizer.from_path(
        path, cp_isolation=_ENCODINGS, steps=1, chunk_size=2**20
    ).best()
    if match is None or "\0" in str(match):
        return None
    # One stray byte makes the detector take UTF-8 for Windows-1252, which garbles every accent.
    if match.encoding == "cp1252" and _is_mostly_utf8(match.raw):
        return None
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def _is_mostly_utf8(content: bytes | bytearray) -> bool:
    """Whether most characters beyond ASCII are well formed, as few are by chance."""
    text = content.decode(errors="replace")
    beyond_ascii = len(text) - len(text.encode("ascii", errors="ignore"))
    return beyond_ascii > 2 * text.count("\N{REPLACEMENT CHARACTER}")


def read_paths(paths: Sequence[Path]) -> Corpus:
    """Reads files, and folders at any depth, in a fixed order."""
    texts: list[str] = []
    skipped = 0
    for path in paths:
        if not path.exists():
            raise ValueError(f"--text: {path} does not exist")
        if path.is_dir():
            files, hidden = _list_files(path, exclude=[".*"])
            found = [text for text in map(read_text, files) if text is not None]
            if not found:
                raise ValueError(f"--text: the folder {path} holds no text files")
            texts += found
            skipped += hidden + len(files) - len(found)
        elif (text := read_text(path)) is not None:
            texts.append(text)
        else:
            raise ValueError(
                f"--text: {path} is binary, or has a cut or stray character, or is not saved as "
                "UTF-8, Windows-1252 or UTF-16 with a byte order mark"
            )

    name = os.fsencode(paths[0].resolve().name).decode(errors="replace")
    if len(paths) > 1:
        name += f" and {len(paths) - 1} more"
    return Corpus(name, "\n".join(texts).encode(), len(texts), skipped)


def read_standard_library() -> Corpus:
    """Python's own sources and help topics: about 10 MB."""
    root = Path(sysconfig.get_path("stdlib"))
    files, _ = _list_files(root, exclude=_OTHER_PROJECTS + _TESTS + _GENERATED)
    sources = [file for file in files if file.suffix == ".py"]
    if not sources:
        raise ValueError(f"{root} holds no Python sources to train on; pass --text")
    name = f"the Python {platform.python_version()} standard library"
    return dataclasses.replace(read_paths(sources), name=name)


def _list_files(folder: Path, exclude: Sequence[str]) -> tuple[list[Path], int]:
    """The files under `folder`, sorted, and the number of entries left out."""
    files: list[Path] = []
    left_out = 0
    for entry in sorted(folder.iterdir()):
        if any(fnmatch.fnmatch(entry.name, pattern) for pattern in exclude):
            left_out += 1
        elif entry.is_file():
            files.append(entry)
        elif entry.is_dir() and not entry.is_symlink():  # A link could lead in a circle.
            inner_files, inner_left_out = _list_files(entry, exclude)
            files += inner_files
            left_out += inner_left_out
        else:
            left_out += 1
    return files, left_out
