import pytest

from tests.report.showcase import build_showcase


@pytest.fixture(scope="session")
def showcase(tmp_path_factory):
    """Published, and not to be changed."""
    return build_showcase(tmp_path_factory.mktemp("showcase") / "a project")
