"""Outside test data, which sits beside the checkout and is not part of it."""

from pathlib import Path

import pytest

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def shared_data(name):
    """The folder `name` of the outside data. Skips the test, or its module, without it."""
    if not (DATA / name).is_dir():
        pytest.skip(f"the outside test data '{name}' is not here", allow_module_level=True)
    return DATA / name
