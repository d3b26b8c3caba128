"""Made-up programs and binaries for the tests that need no compiler, and an S3 server."""

import subprocess
import sys
import uuid
from dataclasses import replace
from types import SimpleNamespace

import pytest

from xla_orch.cache._key import make_key
from xla_orch.protocol._arrays import ArraySpec, MeshSpec, Sharding
from xla_orch.protocol._programs import Binary, Program, Target

# It serves until its standard input closes, so it cannot outlive the tests.
_SERVE = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@pytest.fixture
def sample():
    array = ArraySpec((8, 4), "float32", sharding=Sharding(("data",)))
    return SimpleNamespace(
        array=array,
        program=Program("step", b"module", "digest", (array,), (array,), (0,), (), ("batch['x']",)),
        mesh=MeshSpec(("data", "model"), (2, 1), ("Auto", "Auto"), (0, 1)),
        target=Target("cpu", "cpu", "cpu", None, (("jaxlib", "1.0"),), (), ("avx2", "fma")),
    )


@pytest.fixture
def entry(sample):
    """entry(n) gives the arguments of `Cache.put` for the nth of many different programs."""

    def make(n=0, size=1000, name="step"):
        program = replace(sample.program, digest=f"digest {n}", name=name)
        tiled = Sharding((("data", "model"), None), "pinned_host", ((1, 0), ((8, 128),)))
        data = bytes([n % 256]) * size
        binary = Binary(data, b"options", (tiled,), (Sharding(),), {"temp": 3}, {"flops": 2.5})
        return make_key(program, sample.mesh, sample.target), program, binary

    return make


@pytest.fixture(scope="session")
def s3_server():
    """moto's S3 server in a process of its own on loopback, and an environment that names it."""
    pytest.importorskip("moto")
    s3fs = pytest.importorskip("s3fs")
    server = subprocess.Popen(
        [sys.executable, "-c", _SERVE], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{int(server.stdout.readline())}")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        s3fs.S3FileSystem.clear_instance_cache()
        s3fs.S3FileSystem(skip_instance_cache=True).mkdir("bucket")
        yield
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def s3_url(s3_server):
    return f"s3://bucket/{uuid.uuid4()}"
