"""Files that a command writes. They are checked before the work, and appear whole or not at all."""

import contextlib
import gzip
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from dpr.common.messages import argument

_NOT_CSV = (".parquet", ".pq", ".feather", ".json", ".xls", ".xlsx", ".ods", ".zip", ".bz2", ".xz", ".zst")
_DRAFT_DIGITS = 16


def check_folder(folder: Path, what: str) -> None:
    """Raise unless files can be made in `folder`, which need not exist. `what` is like "a run to runs/a"."""
    nearest = next(filter(os.path.lexists, (folder, *folder.parents, Path())))
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write {what}: {nearest} is not a folder")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise type(error)(f"cannot write {what}: {error.strerror}") from None


def check_file(path: Path, what: str, overwrite: bool) -> None:
    """Raise unless `what`, such as "the plot", may be written to `path`."""
    if _is_stream(path):
        return
    if path.exists() and not path.is_file():
        kind = "a folder" if path.is_dir() else "not a file"
        raise OSError(f"{path} is {kind}, but {what} needs a file name")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(
            f"{path} exists; choose another name for {what}, or pass {argument('overwrite', True)}"
        )
    if path.exists() and not os.access(path, os.W_OK):  # a rename would not ask
        raise PermissionError(f"cannot write {what} to {path}: it is read-only")
    check_folder(_behind_link(path).parent, f"{what} to {path}")


def check_csv(path: Path, what: str, overwrite: bool) -> None:
    check_file(path, what, overwrite)
    if path.suffix.lower() in _NOT_CSV:
        raise ValueError(f"{what} is written as CSV, so {path} should end in .csv or .csv.gz")


def write_csv(path: Path, pieces: Iterable[bytes], overwrite: bool) -> None:
    with open_output(path, overwrite) as file:
        if path.suffix.lower() == ".gz":
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed:
                packed.writelines(pieces)
        else:
            file.writelines(pieces)


@contextlib.contextmanager
def open_output(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Open a file that the user named. A link is followed, and a pipe or a device is written as it is."""
    with _naming(path):
        if _is_stream(path):
            number = descriptor_of(path)  # opened again, a redirected file would lose its position
            stream = path if number is None else os.dup(number)
            with contextlib.suppress(BrokenPipeError), open(stream, "wb") as file:
                yield file
        else:
            with _replacing(_behind_link(path), overwrite) as file:
                yield file


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a draft, which takes the name `path`, and that file's permissions, if the block succeeds."""
    with _naming(path), _replacing(path, overwrite=True) as file:
        yield file


def write_draft(path: Path, content: bytes) -> Path:
    """Write a draft of `path`, for the caller to rename or remove."""
    draft = _new_draft(path)
    with _naming(path), _drafting(path, draft) as file:
        file.write(content)
    return draft


def find_drafts(folder: Path, pattern: str) -> list[Path]:
    """The drafts of the files that match a glob `pattern`, such as those that a killed process left."""
    return list(folder.glob(_draft_name(pattern, "[0-9a-f]" * _DRAFT_DIGITS)))


def sync_folder(folder: Path) -> None:
    """Bring the renames in `folder` to the disk. Windows and some network disks cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def descriptor_of(path: Path) -> int | None:
    """The open file that a name such as /dev/stdout or /dev/fd/3 stands for."""
    if not path.exists() or path.is_dir():
        return None
    if path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    return descriptor_of(path.parent / path.readlink()) if path.is_symlink() else None


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device() or descriptor_of(path) is not None


def _behind_link(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def _replacing(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _new_draft(path)
    try:
        with _drafting(path, draft) as file:
            yield file
        if overwrite or not _linked(draft, path):
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _drafting(path: Path, draft: Path) -> Iterator[BinaryIO]:
    with draft.open("xb") as file:
        if path.exists():
            _copy_access(path, draft)
        yield file
        file.flush()
        os.fsync(file.fileno())  # or the rename could reach the disk first


def _new_draft(path: Path) -> Path:
    return path.with_name(_draft_name(path.name, secrets.token_hex(_DRAFT_DIGITS // 2)))


def _draft_name(name: str, digits: str) -> str:
    return f".{name[:50]}.{digits}.partial"  # cut, since a name has at most 255 bytes


def _copy_access(old: Path, new: Path) -> None:
    """As far as this user may, and the disk can."""
    status = old.stat()
    for owner in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(new, *owner)
    with contextlib.suppress(OSError):
        shutil.copystat(old, new)  # with access lists; writing then sets the time


def _linked(draft: Path, path: Path) -> bool:
    """Unlike a rename, a hard link never replaces a file that appeared meanwhile. Some disks have none."""
    try:
        path.hardlink_to(draft)
    except OSError:
        if os.path.lexists(path):
            raise FileExistsError(
                f"it exists; choose another name, or pass {argument('overwrite', True)}"
            ) from None
        return False
    return True
