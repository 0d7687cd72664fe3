import os
import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_partition_config_from_the_environment(monkeypatch):
    monkeypatch.delenv("SUBGRAPH_PARTITION_CONFIG_FILE", raising=False)
    monkeypatch.delenv("SUBGRAPH_CUSTOM_PARTITION_CONFIG_FILE", raising=False)


# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Apart from the user's. Subprocesses inherit it."""
    os.environ["LITE_MLU_CACHE"] = str(config.cache.mkdir("lite-mlu"))
