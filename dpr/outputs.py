"""Files that a command writes. They are checked before the work, and their folders are made only after it."""

import os
import tempfile
from pathlib import Path

_NOT_CSV = (".parquet", ".pq", ".feather", ".json", ".xls", ".xlsx", ".ods", ".zip", ".bz2", ".xz", ".zst")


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
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, but {what} needs a file name")
    if not os.path.lexists(path):
        check_folder(path.parent, f"{what} to {path}")
    elif not overwrite:
        raise FileExistsError(f"{path} exists; choose another name for {what}, or pass --overwrite")


def check_csv(path: Path, what: str, overwrite: bool) -> None:
    check_file(path, what, overwrite)
    if path.suffix.lower() in _NOT_CSV:
        raise ValueError(f"{what} is written as CSV, so {path} should end in .csv or .csv.gz")


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def write_file(path: Path, content: bytes, overwrite: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb" if overwrite else "xb") as file:
        file.write(content)
