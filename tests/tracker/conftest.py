import pytest

from tests.tracker.toy import Toy


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path)
