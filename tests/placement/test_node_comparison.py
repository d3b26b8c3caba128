import pytest

from xla_orch.placement._compare import DRIVER as FROM_DRIVER
from xla_orch.placement._compare import compare, cut_off, notes
from xla_orch.placement._reports import Report

GIB = 2**30
ITEMS = {
    "Python": "3.11.7",
    "jax": "0.10.2",
    "jaxlib": "0.10.2",
    "numpy": "2.1.0",
    "GPU plugin": "0.10.2",
    "libtpu": "0.0.42",
    "NVIDIA driver": "570.86.15",
    "cuDNN": "9.10.2.21",
    "NCCL": "2.27.3",
    "ptxas": "12.9.86",
    "device kind": "NVIDIA H100",
    "CPU features": "x86_64 avx avx2 avx512f",
    "XLA flags": "",
    "libtpu flags": "",
}
DRIVER = Report("driver", {name: ITEMS[name] for name in ("Python", "jax", "jaxlib", "numpy")})


def node(name, items=None, **fields):
    fields.setdefault("notes", {"GPU plugin": "jax-cuda12-plugin"})
    return Report(name, ITEMS | (items or {}), **fields)


def with_odd(items=None, **fields):
    return [node("a"), node("odd", items, **fields), node("c")]


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_equal_nodes_pass(platform):
    assert compare(with_odd(), DRIVER, platform) == []


def test_one_line_names_the_node_the_item_both_values_and_what_to_do():
    reports = with_odd({"ptxas": "12.2.140"}, notes={"ptxas": "/opt/cuda/bin/ptxas"})
    (finding,) = compare(reports, DRIVER, "gpu")
    assert str(finding) == (
        "node odd: ptxas is 12.2.140 (/opt/cuda/bin/ptxas), but 12.9.86 on 2 other nodes. "
        "Install CUDA 12.9.86 there and point CUDA_ROOT at it, "
        "or leave it out with exclude_nodes=['odd']."
    )


@pytest.mark.parametrize(
    ("platform", "item", "value", "fatal", "words"),
    [
        ("cpu", "Python", "3.12.1", True, "3.11.7 on the driver"),
        ("cpu", "jax", None, True, "jax is missing"),
        ("cpu", "jaxlib", "0.10.1", True, "0.10.1, but 0.10.2 on the driver"),
        ("cpu", "numpy", "3.0.0", False, "2.1.0 on the driver"),
        ("cpu", "ptxas", "12.2.140", False, "CPU workers do not use it"),
        ("cpu", "CPU features", "x86_64 avx avx2", True, "is without 'avx512f', but 'avx512f'"),
        ("cpu", "XLA flags", "--xla_cpu_enable_fast_math=true", True, "fast_math"),
        ("gpu", "GPU plugin", None, True, "xla_orch[gpu]"),
        ("gpu", "GPU plugin", "0.10.1", True, "its jaxlib is 0.10.2"),
        ("gpu", "NVIDIA driver", "550.54", False, "570.86.15 on 2 other nodes"),
        ("gpu", "NVIDIA driver", "470.82", True, "570.86.15 on 2 other nodes, and the minimum"),
        ("gpu", "NCCL", "2.21.5", True, "Install NCCL 2.27.3"),
        ("gpu", "cuDNN", "9.1.0", True, "the minimum is 9.8"),
        ("gpu", "ptxas", None, True, "ptxas is missing, but 12.9.86"),
        ("gpu", "ptxas", "11.8.89", True, "the minimum is 12.1"),
        ("gpu", "device kind", "NVIDIA A100", True, "NVIDIA H100"),
        ("tpu", "libtpu", "0.0.41", True, "0.0.42"),
        ("tpu", "libtpu", None, True, "xla_orch[tpu]"),
        ("tpu", "libtpu flags", "--xla_tpu_x=1", True, "--xla_tpu_x=1"),
    ],
)
def test_a_difference(platform, item, value, fatal, words):
    (finding,) = compare(with_odd({item: value}), DRIVER, platform)
    assert (finding.nodes, finding.item, finding.fatal) == (("odd",), item, fatal)
    assert words in str(finding)


@pytest.mark.parametrize(
    ("platform", "items"),
    [
        ("cpu", {"Python": "3.11.9", "numpy": "2.3.0"}),
        ("cpu", {"ptxas": None, "GPU plugin": None, "NCCL": None, "device kind": None}),
        ("cpu", {"XLA flags": "--xla_dump_to=/dump"}),
        ("gpu", {"CPU features": "x86_64 avx", "libtpu": None}),
    ],
)
def test_a_harmless_difference_is_only_noted(platform, items):
    assert compare(with_odd(items), DRIVER, platform) == []
    found = notes(with_odd(items), DRIVER)
    assert found["a"] == found["c"] == ""
    assert all(f"{item} is " in found["odd"] for item in items)


def test_capping_the_instruction_set_makes_cpus_alike():
    capped = {"XLA flags": "--xla_cpu_max_isa=AVX2"}
    reports = [node("a", capped), node("b", capped | {"CPU features": "x86_64 avx avx2"})]
    assert compare(reports, DRIVER, "cpu") == []


def test_of_two_nodes_the_older_is_named():
    reports = [node("old", {"ptxas": "12.9.86"}), node("new", {"ptxas": "12.10.1"})]
    assert [finding.nodes for finding in compare(reports, DRIVER, "gpu")] == [("old",)]


@pytest.mark.parametrize("items", [{"jax": "0.10.3"}, {"ptxas": "11.8.89"}])
def test_a_majority_can_be_wrong(items):
    (finding,) = compare([node("a", items), node("b", items), node("c")], DRIVER, "gpu")
    assert str(finding).startswith("nodes a, b: ")


def gpu(**fields):
    return {"index": "0", "capability": "9.0", "free_memory": 80 * GIB, "memory": 80 * GIB} | fields


@pytest.mark.parametrize(
    ("report", "words"),
    [
        (node("a", gpus=[gpu(free_memory=GIB)]), "free memory on GPU 0 is 1.0 GiB"),
        (node("a", {"ptxas": "12.6.85"}, gpus=[gpu(capability="10.0")]), "the minimum is 12.8"),
        (node("a", free_memory=GIB // 8, workers=8), "free memory is 0.1 GiB"),
        (node("a", notes={"GPU plugin": "jax-cuda13-plugin"}), "the minimum is 580"),
        (node("a", notes={"nvidia-smi": "version mismatch"}), "failing (version mismatch)"),
    ],
)
def test_a_node_alone_is_held_against_minimums(report, words):
    (finding,) = compare([report], DRIVER, "gpu")
    assert words in str(finding)


def test_flags_that_only_the_driver_has_are_pointed_out():
    driver = Report("driver", {**DRIVER.items, "XLA flags": "--xla_gpu_autotune_level=0"})
    (finding,) = compare(with_odd(), driver, "gpu")
    assert not finding.fatal
    assert "autotune_level" in str(finding)


def test_only_reserved_gpus_count():
    gpus = [gpu(uuid="GPU-a", kind="display"), gpu(index="1", uuid="GPU-b", kind="H100")]
    probed = {"items": {}, "notes": {}, "gpus": gpus, "free_memory": None}
    assert Report.of("a", probed, gpu_ids=["1"]).items["device kind"] == "H100"


@pytest.mark.parametrize(
    ("pairs", "blamed"),
    [
        ([("a", "b"), ("c", "b")], ["b"]),
        ([("b", "a"), ("b", "c")], ["b"]),
        ([(FROM_DRIVER, "a"), (FROM_DRIVER, "b")], ["a", "b"]),
    ],
)
def test_the_node_that_explains_failed_connections_is_blamed(pairs, blamed):
    assert [f.nodes[0] for f in cut_off(dict.fromkeys(pairs, "refused"))] == blamed
