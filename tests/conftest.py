import gc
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
# Files and tests that `make test-long` runs, so that `make test` stays quick. CI runs both.
LONG = {
    "test_a_bad_link_and_little_memory_change_nothing",
    "test_a_gated_or_unknown_model_says_what_to_do",
    "test_a_model_alone_is_compared_with_its_lookups",
    "test_a_pair_is_started_compared_in_turns_and_stopped",
    "test_a_script_needs_no_main_guard_and_no_close",
    "test_a_server_drafts_with_a_head_and_needs_no_tuning",
    "test_a_start_up_error_names_its_cause_with_no_traceback",
    "test_another_users_drafts_are_not_counted_as_ours",
    "test_any_url_takes_each_kind_of_load_and_failures_are_counted",
    "test_every_row_has_the_same_gpus_and_the_best_earns_most_with_them",
    "test_float32_answers_equal_transformers_under_every_policy",
    "test_freezing_killing_and_restarting_the_drafter_change_no_text",
    "test_no_asks_disturb_a_drafters_own_users",
    "test_no_child_outlives_the_server",
    "test_no_fault_of_a_peer_at_any_stage_takes_the_other_down",
    "test_predictions",
    "test_real_bits",
    "test_released_peers",
    "test_seeded_answers_are_the_same_under_every_policy",
    "test_sighup_changes_the_keys_and_loses_no_request",
    "test_sigterm_drains_until_the_timeout",
    "test_stalls",
    "test_the_demo_streams_measures_and_compares",
    "test_too_little_memory_says_what_to_lower",
}
if not torch.cuda.is_available():  # Triton's interpreter is slow
    LONG |= {
        "test_rows_alone",
        "test_cuda_kernels",
        "test_cuda_layers",
        "test_graphs",
        "test_tree_kernels",
    }


@pytest.hookimpl(tryfirst=True)  # before tests are selected by their marks
def pytest_collection_modifyitems(items):
    for item in items:
        if LONG & {item.path.stem, item.originalname}:
            item.add_marker(pytest.mark.long)
    items.sort(key=lambda item: item.path.stem not in SLOWEST_FIRST)


@pytest.fixture(autouse=True)
def _own_log_settings():
    """A plugin or a command sets logging up for its whole process, which here outlives the test."""
    logger = logging.getLogger("spectre")
    before = logger.level, logger.handlers[:], logger.propagate
    yield
    level, logger.handlers, logger.propagate = before
    logger.setLevel(level)


@pytest.fixture(autouse=True)
def _freed_gpu_memory():
    """Workers share the GPU, and each would keep the most that any of its tests has needed."""
    yield
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def model():
    return models.random_model()


@pytest.fixture(scope="session")
def target(model):
    return models.checkpoint_of(model)


@pytest.fixture(scope="session")
def drafter(model):
    return models.checkpoint_of(models.blurred(model, 0.04), "drafter")
