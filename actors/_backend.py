"""Opens this worker's one device, as a member of a gang."""

import importlib.metadata
import os
import platform as host
import shlex
from pathlib import Path
from typing import Any

import jax

from xla_orch import _jax
from xla_orch.protocol._programs import Target

# The stream and Ray notice a death long before this. It only has to outlast a loaded machine.
HEARTBEAT_SECONDS = 300
_JOIN_SECONDS = 300
_JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}


def choose(platform: str) -> None:
    """Undoes the pin to the CPU that importing xla_orch makes. A missing device is an error."""
    jax.config.update("jax_platforms", _JAX_PLATFORMS[platform])
    jax.config.update("jax_num_cpu_devices", 1)
    # A CPU program then runs on the calling thread, which saves two wake-ups for each step.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if platform == "gpu":
        jax.config.update("jax_cuda_visible_devices", "0")
        # Sharded autotuning would wait for peers, and one worker compiles alone.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_shard_autotuning=false".strip()


def open_device(address: str, coordinator: str | None, process: int, processes: int) -> Any:
    if coordinator is not None:
        _jax.join_gang(coordinator, process, processes, HEARTBEAT_SECONDS, _JOIN_SECONDS)
        _jax.bind_gloo(address)
    _jax.prepare_to_execute()
    return jax.local_devices()[0]


def describe(device: Any) -> Target:
    mesh = jax.sharding.Mesh([device], ("device",)).abstract_mesh.abstract_device
    assert mesh is not None
    flags = shlex.split(os.environ.get("XLA_FLAGS", ""))
    chip: tuple[int, ...] = ()
    if device.platform == "tpu":
        flags += shlex.split(os.environ.get("LIBTPU_INIT_ARGS", ""))
        chip = (*device.coords, device.core_on_chip)
    return Target(
        platform=device.platform,
        lowering_platform=mesh.platform,
        device_kind=device.device_kind,
        cores=mesh.num_cores,
        versions=_versions(device.platform),
        xla_flags=tuple(flags),
        cpu_features=_cpu_features() if device.platform == "cpu" else (),
        chip=chip,
    )


def _versions(platform: str) -> tuple[tuple[str, str], ...]:
    found = {"jaxlib": jax.lib.__version__}
    prefixes = {"gpu": ("jax-cuda", "jax-rocm"), "tpu": ("libtpu",)}.get(platform)
    for distribution in importlib.metadata.distributions() if prefixes else ():
        name = distribution.name.lower().replace("_", "-")
        if prefixes and name.startswith(prefixes):
            found[name] = distribution.version
    return tuple(sorted(found.items()))


def _cpu_features() -> tuple[str, ...]:
    try:
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(("flags", "Features")):
                return tuple(sorted(line.partition(":")[2].split()))
    except OSError:
        pass
    return (host.machine(), host.processor())
