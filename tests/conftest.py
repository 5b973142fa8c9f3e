import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
# Tiny models run faster so, and other tests and servers need the other cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

from tests.support import models  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


# Each file runs on one worker. A long one that started last would leave the other worker idle.
SLOWEST_FIRST = "test_processes", "test_simulation", "test_routes", "test_real_weights", "test_auto"


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in SLOWEST_FIRST)


@pytest.fixture(autouse=True)
def _own_log_settings():
    """A plugin or a command sets logging up for its whole process, which here outlives the test."""
    logger = logging.getLogger("spectre")
    before = logger.level, logger.handlers[:], logger.propagate
    yield
    level, logger.handlers, logger.propagate = before
    logger.setLevel(level)


@pytest.fixture(scope="session")
def model():
    return models.random_model()


@pytest.fixture(scope="session")
def target(model):
    return models.checkpoint_of(model)


@pytest.fixture(scope="session")
def drafter(model):
    return models.checkpoint_of(models.blurred(model, 0.04), "drafter")
