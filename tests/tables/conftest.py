import pytest

from dpr.tables.read_options import ReadOptions
from dpr.tables.table import as_table


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def read(write):
    """The Table of a file with these contents."""
    return lambda content, names=None, **options: as_table(
        write(content), names, options=ReadOptions(**options)
    )
