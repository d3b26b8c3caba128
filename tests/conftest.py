"""Fixtures that all suites share. Starting Ray and a gang takes many seconds, so both are kept."""

import contextlib
import gc
import os
import subprocess
import sys
import textwrap

import jax
import pytest

import xla_orch as xo
from xla_orch.placement._session import acquire

# Plain `jax.jit` on four devices of this process is what results are held against.
jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption(
        "--platform",
        default="cpu",
        choices=["cpu", "gpu", "tpu"],
        help="run the tests marked `core` on four devices of this kind",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--platform") != "cpu":
        config.hook.pytest_deselected(items=[i for i in items if not i.get_closest_marker("core")])
        items[:] = [item for item in items if item.get_closest_marker("core")]


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """No test reads or fills the user's own compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_ORCH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def platform(request):
    return request.config.getoption("--platform")


@pytest.fixture(scope="session")
def ray_session():
    """Keeps one Ray up for all the clusters of this process."""
    session = acquire(None)
    yield session
    session.release()


class _Shared:
    def __init__(self, platform):
        self.platform = platform
        self.cluster = None

    def get(self):
        if self.cluster is None or self.cluster.failure:
            self.close()
            self.cluster = xo.Cluster(devices=4, platform=self.platform)
        return self.cluster

    def close(self):
        if self.cluster is not None:
            self.cluster.close(timeout=0)
            self.cluster = None


@pytest.fixture(scope="session")
def _shared(ray_session, platform):
    with contextlib.closing(_Shared(platform)) as shared:
        yield shared


@pytest.fixture
def cluster(_shared):
    """Four workers that many tests use in turn. They are replaced if a test breaks them."""
    gc.collect()  # so that an earlier test's arrays are not counted
    return _shared.get()


@pytest.fixture
def new_cluster(_shared, platform):
    """Makes clusters of the test's own, by default of two workers, and closes them after it."""
    if platform != "cpu":
        _shared.close()  # an accelerator has one owner
    with contextlib.ExitStack() as stack:

        def make(**options):
            made = xo.Cluster(**{"devices": 2, "platform": platform, **options})
            stack.callback(made.close, timeout=0)
            return made

        yield make


@pytest.fixture
def driver(ray_session, tmp_path):
    """Starts a script as another driver on the same Ray, and returns its process."""
    import ray

    processes = []

    def start(source, **env):
        script = tmp_path / f"driver_{len(processes)}.py"
        script.write_text(textwrap.dedent(source))
        address = ray.get_runtime_context().gcs_address
        process = subprocess.Popen(
            [sys.executable, str(script)],
            env={**os.environ, "RAY_ADDRESS": address, **env},
            cwd=tmp_path,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate()
