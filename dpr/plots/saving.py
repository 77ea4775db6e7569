"""Saving a picture where a command was told to."""

import io
import os
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from dpr.common.atomic_files import check_file, open_output

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def figure_saver(path: str | os.PathLike[str], *, overwrite: bool = False) -> Callable[[Figure], None]:
    """Check `path` now, before any long work, and return the function that saves a figure there."""
    target = Path(path)
    suffix = target.suffix.lower()
    check_file(target, "the plot", overwrite)
    if suffix not in _SUFFIXES:
        raise ValueError(f"the plot's name, {target}, should end in one of {', '.join(_SUFFIXES)}")

    def save(figure: Figure) -> None:
        with open_output(target, overwrite) as file:
            file.write(figure_bytes(figure, suffix[1:]))

    return save


def figure_bytes(figure: Figure, kind: str = "png") -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format=kind)
    return picture.getvalue()
