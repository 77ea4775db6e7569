"""Time zones: the one that a file's offsets follow, and local times in one."""

from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from dpr.common.messages import argument
from dpr.tables.notes import Kind, Note, Notes
from dpr.tables.times.written_dates import WrittenDates

# One zone for each common rule of daylight saving. Offsets that match one say when they will next change.
_ZONES = (
    *(f"Europe/{city}" for city in ("London", "Paris", "Athens")),
    *(f"America/{city}" for city in ("Halifax", "New_York", "Chicago", "Denver", "Los_Angeles", "Anchorage")),
    *("Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland", "America/Santiago", "Asia/Jerusalem"),
)


def find_zone(dates: WrittenDates, order: str | None) -> tuple[str | None, Notes]:
    if dates.offsets is None or dates.offsets.nunique() < 2:
        return None, ()
    wall = dates.wall_clock(order)
    utc = (wall - dates.offsets).tz_localize("UTC")
    known = utc.notna()
    for zone in _ZONES if known.any() else ():
        if (utc[known].tz_convert(zone).tz_localize(None) == wall[known]).all():
            fact = f"The offsets change as in {zone}"
            return zone, (Note(Kind.LAYOUT, fact, f"see {argument('timezone', zone)}"),)
    return None, ()


def in_zone(times: pd.DatetimeIndex, series: np.ndarray, zone: str) -> pd.DatetimeIndex:
    """Times as the zone's clocks show them. An hour that a series has twice is told apart by its order."""
    try:
        place = ZoneInfo(zone)
    except (KeyError, ValueError, OSError):
        raise ValueError(
            f"{argument('timezone')} is {zone!r}, but should be a name like 'Europe/Paris'"
        ) from None
    if times.tz:
        return times.tz_convert(place)
    newest_first = len(times) > 1 and (times[1:] < times[:-1]).mean() > 0.5
    rows = pd.DataFrame({"series": series, "time": times})
    second = rows.duplicated(keep="last" if newest_first else "first")
    local = times.tz_localize(place, ambiguous=~second.to_numpy(), nonexistent="NaT")
    if local.hasnans:
        raise ValueError(f"the time {times[local.isna()][0]} does not exist in {zone}, whose clocks skip it")
    return local
