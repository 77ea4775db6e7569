"""Users' names in a picture: never a formula, never an empty box, never longer than their room."""

import functools
import unicodedata

from matplotlib import font_manager, rcParams
from matplotlib.text import Text

from dpr.common.messages import printable


def set_label(artist: Text, text: object, room: int) -> None:
    """Make `artist` show `text` as it is, in about `room` letters' width."""
    # Cutting first keeps a huge name cheap. Each round of escapes lengthens it, so it is cut again.
    label = _shortened(printable(_shortened(str(text), room)), room)
    families = {character: _family_with(character) for character in label if not character.isascii()}
    for character, family in families.items():
        if family is None:
            label = label.replace(character, character.encode("unicode_escape").decode())
    artist.set(
        text=_shortened(label, room),
        fontfamily=[*rcParams["font.family"], *sorted(set(filter(None, families.values())))],
        parse_math=False,  # or two dollar signs would start a formula
        usetex=False,
    )


def _shortened(text: str, room: int) -> str:
    """Cut out the middle: names of channels and files often differ only at their end."""
    if widths := [_width(character) for character in text[:room]]:
        room = int(room * len(widths) / sum(widths))
    return text if len(text) <= room else f"{text[: room // 2]}…{text[-((room - 1) // 2) :]}"


def _width(character: str) -> float:
    """Roughly, in small letters."""
    if character in "MW" or unicodedata.east_asian_width(character) in ("W", "F"):
        return 1.7
    return 1.25 if character.isupper() else 1


@functools.cache
def _family_with(character: str) -> str | None:
    """An installed font that can draw `character`. Matplotlib's own has no Chinese, for one."""
    installed = {
        font.name
        for font in font_manager.fontManager.ttflist
        # Last Resort has a box for every character.
        if font.style == "normal"
        and font.weight in (400, 500)
        and "lastresort" not in font.name.replace(" ", "").lower()
    }
    for family in ["DejaVu Sans", *sorted(installed)]:
        path = font_manager.findfont(font_manager.FontProperties(family=[family]))
        if font_manager.get_font(path).get_char_index(ord(character)):
            return family
    return None
