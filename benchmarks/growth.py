"""Time and memory as steps and arrays grow, on 2 CPU workers.

python benchmarks/growth.py [--steps 1000000]
"""

import argparse
import time

import _steps
import psutil

import xla_orch as xo


def resident(cluster: xo.Cluster) -> list[float]:
    """Megabytes in the driver, then in each worker."""
    pids = [None, *(worker.pid for worker in cluster.workers)]
    return [psutil.Process(pid).memory_info().rss / 1e6 for pid in pids]


def chained(mesh: xo.Mesh, arrays: int, steps: int, laps: int) -> None:
    step = _steps.add(arrays)
    fn, state = mesh.jit(step.fn, **step.options), mesh.put(step.state, step.spec)
    state = xo.block_until_ready(fn(state))
    before = resident(mesh.cluster)
    for lap in range(1, laps + 1):
        start = time.perf_counter()
        for _ in range(steps // laps):
            state = fn(state)
        xo.block_until_ready(state)
        each = (time.perf_counter() - start) / (steps // laps) * 1e6
        growth = [f"{b - a:+.1f}" for a, b in zip(before, resident(mesh.cluster), strict=True)]
        print(
            f"{arrays:6,} arrays, {lap * steps // laps:9,} steps: {each:9,.1f} us a step, "
            f"{each / arrays:5.2f} us an array; MB in the driver and workers {' '.join(growth)}"
        )
    assert xo.get(state[-1])[0] == steps // laps * laps + 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    with xo.Cluster(devices=_steps.WORKERS, platform="cpu") as cluster:
        mesh = cluster.mesh({"data": _steps.WORKERS})
        chained(mesh, 1, steps, laps=10)
        for arrays in (100, 1_000, 10_000):
            chained(mesh, arrays, 1_000_000 // arrays, laps=1)


if __name__ == "__main__":
    main()
