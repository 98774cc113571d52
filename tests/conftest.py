import atexit
import contextlib
import os
import tempfile

import hypothesis
import pytest
import ray

from bathyal.distributed.cluster import open_private_ray

# Set before support.py copies the environment: the record of trusted code is stored there.
_state_directory = tempfile.TemporaryDirectory(prefix="bathyal-state-")
atexit.register(_state_directory.cleanup)
os.environ["XDG_STATE_HOME"] = _state_directory.name
# Without credentials, botocore would query the instance metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def open_shared_ray():
    """Stopping Ray restores `os.environ`; keep the variables that fixtures set in the meantime."""
    with open_private_ray():
        initial_variables = set(os.environ.items())
        yield
        fixture_variables = set(os.environ.items()) - initial_variables
    os.environ.update(fixture_variables)


@pytest.fixture(scope="session")
def ray_stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(autouse=True)
def ray_for_marked_tests(request, ray_stack):
    """Avoids a Ray startup per test. Tests that run the CLI start a private Ray."""
    if not request.node.get_closest_marker("ray"):
        ray_stack.close()  # otherwise runs are planned for the shared Ray, as for a joined cluster
    elif not ray.is_initialized():
        ray_stack.enter_context(open_shared_ray())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run the Ray tests consecutively in one process, so that they share one Ray."""
    items.sort(key=lambda item: bool(item.get_closest_marker("ray")))
    for item in items:
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.xdist_group("ray"))
