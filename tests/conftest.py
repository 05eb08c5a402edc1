import atexit
import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this as it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Inductor's own loops are not the subject, and probing for their vectors takes longer than compiling them.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    atexit.register(gc.unfreeze)  # Or Triton would report what the fixture below has frozen as leaks.
    gc.set_threshold(700)  # Python's default. Unlike a brief process, this one has whole models to free.


@pytest.fixture(scope="module", autouse=True)
def _earlier_modules_objects_are_not_scanned():
    """Each stage of training collects garbage, which would take longer than a tiny stage does."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AMGN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("AMGN_TEST_DATA"):
        pytest.skip("AMGN_TEST_DATA does not name a folder of real HotpotQA data")
    return Path(os.environ["AMGN_TEST_DATA"])
