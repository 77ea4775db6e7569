"""Saving a picture where a command was told to."""

import io
import os
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure

from dpr.outputs import check_file, write_file

_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def figure_saver(path: str | os.PathLike[str], *, overwrite: bool = False) -> Callable[[Figure], None]:
    """Check `path` now, before any long work, and return the function that saves a figure there."""
    target = Path(path)
    suffix = target.suffix.lower()
    check_file(target, "the plot", overwrite)
    if suffix not in _SUFFIXES:
        raise ValueError(f"the plot's name, {target}, should end in one of {', '.join(_SUFFIXES)}")

    def save(figure: Figure) -> None:
        picture = io.BytesIO()  # drawn first, so that a failure leaves no half of a file
        figure.savefig(picture, format=suffix[1:])
        write_file(target, picture.getvalue(), overwrite)

    return save
