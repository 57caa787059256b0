"""Writes a file so that it is either whole or as it was."""

import os
import secrets
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """The new file has no name until it is complete, where the file system allows, so a kill leaves nothing behind."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}: it is a folder or a device, expected a file name")
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    nameless = _nameless_file(path.parent)
    try:
        with partial.open("xb") if nameless is None else open(nameless, "wb") as file:
            if path.exists():
                os.fchmod(file.fileno(), path.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            if nameless is not None:
                # Any src_dir_fd makes Python call linkat, which follows the link in /proc.
                os.link(f"/proc/self/fd/{nameless}", partial, src_dir_fd=nameless)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _nameless_file(folder: Path) -> int | None:
    """A file descriptor. Linux's local file systems have such files; macOS and NFS do not."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666) if os.path.isdir("/proc/self/fd") else None
    except (AttributeError, OSError):
        return None
