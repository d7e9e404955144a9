"""Every test runs apart from the user's cache, tuning tables and settings."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent  # The workers share one compile cache.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SMM_CACHE_DIR", str(root / "cache"))
        patch.setenv("SMM_TUNING_DIR", str(root / "no-tables"))
        patch.delenv("SMM_DEVICE", raising=False)
        patch.delenv("SMM_NUM_THREADS", raising=False)
        yield
