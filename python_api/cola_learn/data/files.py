"""Finds a data set's files in a folder or an archive, or downloads them."""

import gzip
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import numpy as np

MOST_BYTES = 2**31  # of one file, unpacked
MOST_DEPTH = 4  # of folders below the one that was named
ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.xz", ".tar.bz2")


class File(NamedTuple):
    name: str  # for messages
    content: bytes


class Arrays(NamedTuple):
    """A labelled data set. The labels are class ids from 0."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def download(name: str, url: str | dict[str, str], checksums: dict[str, str]) -> Path:
    """The cache folder `name`, holding each file in `checksums`. `url` is their folder's, or each file's own."""
    import pooch

    folder = Path(os.environ.get("COLA_KERNELS_CACHE") or pooch.os_cache("cola-kernels")) / name
    addresses = {file: url + file for file in checksums} if isinstance(url, str) else url
    for file, checksum in checksums.items():
        try:
            pooch.retrieve(addresses[file], checksum, file, folder)
        except (OSError, ValueError) as error:
            wanted = "".join(f"\n  {address} as {name}" for name, address in addresses.items())
            raise OSError(
                f"cannot download {addresses[file]}: {error}\n"
                f"Save these files in one folder yourself, and name it with --data:{wanted}"
            ) from None
    return folder


def read_files(source: Path, *patterns: str) -> list[File]:
    """For each lower-case pattern, the file of that name in or below `source`, a folder or an archive.

    A file may be gzipped. Nothing is unpacked to disk.
    """
    if not source.exists():
        raise FileNotFoundError(f"there is no file or folder {source}")
    found: dict[str, File] = {}
    archives = [] if source.is_dir() else [source]
    for depth in range(MOST_DEPTH + 1 if source.is_dir() else 0):
        paths = sorted(path for path in source.glob("*/" * depth + "*") if path.is_file())
        archives += [path for path in paths if depth == 0 and _is_archive(path.name)]
        for pattern in [pattern for pattern in patterns if pattern not in found]:
            if matches := [path for path in paths if _matches(path.name, pattern)]:
                if matches[0].parent != matches[-1].parent:
                    raise ValueError(f"found both {matches[0]} and {matches[-1]}; name the folder of the one you mean")
                found[pattern] = read_file(matches[0])
        if len(found) == len(patterns):
            break
    for archive in archives:
        if len(found) < len(patterns):
            if not _is_archive(archive.name):
                raise ValueError(f"{archive} is a single file, expected the data set's folder or archive")
            with archive.open("rb") as stream:
                _search_archive(str(archive), stream, patterns, found)
    if missing := [pattern for pattern in patterns if pattern not in found]:
        names = ", ".join(pattern.replace("?", "-").strip("*") for pattern in missing)
        raise FileNotFoundError(f"{source} does not hold {names} (gzipped or not)")
    return [found[pattern] for pattern in patterns]


def read_file(path: Path) -> File:
    """One file, which may be gzipped."""
    with path.open("rb") as stream:
        return _read(str(path), stream)


def walk(source: Path, pattern: str) -> Iterator[tuple[tuple[str, ...], File]]:
    """Every file in or below `source`, a folder or an archive, whose lower-case path ends in the regular expression.

    Yields the expression's groups and the file. Of files with the same groups, such as an archive's and its unpacked
    copy, only the first counts.
    """
    if not source.exists():
        raise FileNotFoundError(f"there is no file or folder {source}")
    ending, seen = re.compile(rf"(?:^|/){pattern}(?:\.gz)?$"), set()

    def wanted(name: str) -> tuple[str, ...] | None:
        match = ending.search(name.lower())
        if match is None or match.groups() in seen:
            return None
        seen.add(match.groups())
        return match.groups()

    def search(name: str, stream: IO[bytes], depth: int) -> Iterator[tuple[tuple[str, ...], File]]:
        with unpacking(name):
            for path, member in _members(name, stream):
                if _is_archive(PurePosixPath(path).name) and depth:
                    yield from search(f"{name}/{path}", member, depth - 1)
                elif groups := wanted(path):
                    yield groups, _read(f"{name}/{path}", member)

    paths = [source]
    if source.is_dir():
        paths = [path for depth in range(MOST_DEPTH + 1) for path in sorted(source.glob("*/" * depth + "*"))]
    for path in paths:
        if groups := wanted(path.as_posix()):
            yield groups, read_file(path)
    for path in [path for path in paths if _is_archive(path.name) and path.is_file()]:
        with path.open("rb") as stream:
            yield from search(str(path), stream, 1)


def _read(name: str, stream: IO[bytes]) -> File:
    with unpacking(name):
        # By content, as a browser may unpack a download and leave its name.
        packed = stream.peek(2)[:2] == b"\x1f\x8b"  # type: ignore[attr-defined]
        content = (gzip.GzipFile(fileobj=stream) if packed else stream).read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"{name} holds more than {MOST_BYTES:,} bytes, which is the limit for one file")
    return File(name, content)


def _is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVES) and not name.startswith(".")


def _matches(name: str, pattern: str) -> bool:
    return fnmatch(name.lower().removesuffix(".gz"), pattern)


def _search_archive(
    name: str, stream: IO[bytes], patterns: tuple[str, ...], found: dict[str, File], nested: bool = False
) -> None:
    with unpacking(name):
        for path, member in _members(name, stream):
            base = PurePosixPath(path).name
            if _is_archive(base) and not nested:
                _search_archive(f"{name}/{path}", member, patterns, found, nested=True)
            for pattern in patterns:
                if pattern not in found and _matches(base, pattern):
                    found[pattern] = _read(f"{name}/{path}", member)
            if len(found) == len(patterns):
                return


def _members(name: str, stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    if name.lower().endswith(".zip"):
        with zipfile.ZipFile(stream) as zipped:
            yield from ((member, zipped.open(member)) for member in zipped.namelist() if not member.endswith("/"))
    else:
        with tarfile.open(fileobj=stream) as tar:
            yield from ((info.name, file) for info in tar if info.isfile() and (file := tar.extractfile(info)))


_DAMAGE = EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError


@contextmanager
def unpacking(name: str) -> Iterator[None]:
    """Turns what goes wrong while unpacking into a ValueError that names the file."""
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"cannot unpack {name}: it is cut short or damaged; fetch it again ({error})") from None
    except RuntimeError as error:  # a zip file with a password, or packed by a method that Python lacks
        raise ValueError(f"cannot unpack {name}: {error}; unpack it yourself and name the folder") from None
