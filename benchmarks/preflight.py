"""What the preflight adds to a cluster's start, and how soon it names a bad node.

    python benchmarks/preflight.py [--devices 4] [--pairs 5]

Starts with and without the preflight alternate on one running Ray, so Ray's own start does not
flatter the ratio. The bad nodes are further Ray nodes on this machine's loopback.
"""

import argparse
import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")

import ray
import ray.cluster_utils

import xla_orch as xo

SMALL = {"num_cpus": 1, "object_store_memory": 100 * 2**20}


def seconds_to_start(devices: int, preflight: str) -> float:
    start = time.perf_counter()
    options = {"platform": "cpu", "cpus_per_worker": 0, "cache_dir": False}
    with xo.Cluster(devices=devices, preflight=preflight, **options):
        seconds = time.perf_counter() - start
    time.sleep(1)  # The old workers' exit would slow the next start.
    return seconds


def overhead(devices: int, pairs: int) -> bool:
    seconds_to_start(devices, "raise")
    times: dict[str, list[float]] = {"skip": [], "raise": []}
    for pair in range(pairs):
        for mode in ("skip", "raise") if pair % 2 else ("raise", "skip"):
            times[mode].append(seconds_to_start(devices, mode))
    without, with_it = (statistics.median(each) for each in times.values())
    added = [b - a for a, b in zip(times["skip"], times["raise"], strict=True)]
    limit = max(1.0, 0.1 * without)
    print(
        f"{devices} workers: {without:.2f} s without, {with_it:.2f} s with. Added, by pair: median "
        f"{statistics.median(added):.2f} s ({min(added):.2f} to {max(added):.2f}), "
        f"target under {limit:.2f} s"
    )
    return statistics.median(added) < limit


@contextlib.contextmanager
def broken_jaxlib() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jaxlib.py").write_text("raise ImportError('half an upgrade')")
        Path(folder, "jaxlib-0.4.0.dist-info").mkdir()
        Path(folder, "jaxlib-0.4.0.dist-info/METADATA").write_text("Name: jaxlib\nVersion: 0.4.0")
        yield {"PYTHONPATH": folder}


def time_to_name(nodes: ray.cluster_utils.Cluster, label: str, env: dict[str, str]) -> bool:
    with mock.patch.dict(os.environ, env):
        bad = nodes.add_node(**SMALL)
    start, named = time.perf_counter(), []
    try:
        xo.Cluster(devices=3, platform="cpu", cache_dir=False).close()
    except xo.PreflightError as error:
        named = error.nodes
    seconds = time.perf_counter() - start
    right = named == [bad.node_id]
    nodes.remove_node(bad)
    print(f"{label}: {'named' if right else 'NOT named'} in {seconds:.1f} s, target under 30 s")
    return right and seconds < 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--pairs", type=int, default=5)
    arguments = parser.parse_args()
    # Through the usual folder, these nodes would announce themselves to any later ray.init().
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["RAY_TMPDIR"] = folder.name
    nodes = ray.cluster_utils.Cluster()
    nodes.add_node(include_dashboard=False, **SMALL)
    ray.init(nodes.address, log_to_driver=False)
    met = [overhead(arguments.devices, arguments.pairs)]
    nodes.add_node(**SMALL)
    met.append(time_to_name(nodes, "other flags", {"XLA_FLAGS": "--xla_cpu_enable_fast_math=true"}))
    with broken_jaxlib() as env:
        met.append(time_to_name(nodes, "a jaxlib that cannot be imported", env))
    ray.shutdown()
    nodes.shutdown()
    folder.cleanup()
    raise SystemExit(0 if all(met) else "a target was missed")


if __name__ == "__main__":
    main()
