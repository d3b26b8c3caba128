import json

import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save, save_file

import xla_orch as xo
from xla_orch.protocol import _safetensors

RNG = np.random.default_rng(0)
FIRST = {
    "embed.weight": RNG.normal(size=(8, 4096)).astype(np.float32),
    "layers.0.bias": RNG.normal(size=8).astype(jnp.bfloat16),
}
SECOND = {
    "layers.0.conv": RNG.normal(size=(4, 6, 2)).astype(np.float16),
    "step": np.array(7, np.int64),
    "none": np.zeros((0, 4), np.float32),
}
MODEL = FIRST | SECOND


@pytest.fixture
def folder(tmp_path):
    save_file(FIRST, tmp_path / "model-1.safetensors", {"format": "pt"})
    save_file(SECOND, tmp_path / "model-2.safetensors")
    return tmp_path


@pytest.mark.core
def test_a_sharded_model_loads_by_name(cluster, folder):
    mesh = cluster.mesh({"a": 2, "b": 2})
    loaded = mesh.load_safetensors(folder, lambda _, leaf: P(*"ab"[: leaf.ndim]))
    assert loaded["embed.weight"].spec == P("a", "b")
    assert loaded["layers.0.bias"].dtype == jnp.bfloat16
    np.testing.assert_equal(xo.get(loaded), MODEL)

    halved = xo.get(mesh.load_safetensors(folder, dtype=jnp.bfloat16))
    np.testing.assert_equal(halved["embed.weight"], FIRST["embed.weight"].astype(jnp.bfloat16))
    assert halved["step"].dtype == np.int32


def test_like_chooses_the_tensors_and_the_tree(cluster, folder):
    mesh = cluster.mesh({"a": 4})
    like = {"layers": [{"bias": jax.ShapeDtypeStruct((8,), jnp.float32)}]}
    bias = mesh.load_safetensors(folder, P("a"), like)["layers"][0]["bias"]
    np.testing.assert_array_equal(bias, FIRST["layers.0.bias"].astype(np.float32), strict=True)
    with pytest.raises(xo.ConfigError, match=r"no tensor 'steps'.*mean 'step'"):
        mesh.load_safetensors(folder, like={"steps": np.zeros(())})
    with pytest.raises(xo.ConfigError, match=r"'step' has shape \(\).*\(2,\)"):
        mesh.load_safetensors(folder, like={"step": np.zeros(2)})


def test_an_integer_that_would_wrap_is_refused(cluster, tmp_path):
    save_file({"ids": np.array([1 << 40])}, tmp_path / "m.safetensors")
    with pytest.raises(xo.ProgramError, match="do not fit int32"):
        cluster.mesh({"a": 4}).load_safetensors(tmp_path)


def test_each_process_reads_only_its_own_bytes(cluster, tmp_path):
    save_file({"w": np.ones((512, 16384), np.float32)}, tmp_path / "m.safetensors")
    mesh, size = cluster.mesh({"a": 4}), 32 << 20
    mesh.load_safetensors(tmp_path, P("a"))  # so that imports are not counted
    processes = [psutil.Process(), *(psutil.Process(w.pid) for w in cluster.workers)]
    before = np.array([p.io_counters().read_chars for p in processes])
    mesh.load_safetensors(tmp_path, P(None, "a"))
    driver, *workers = [p.io_counters().read_chars for p in processes] - before
    assert driver < size / 16
    assert all(size / 4 <= count < size / 3 for count in workers)


@pytest.mark.parametrize("where", ["local", "memory://"])
def test_any_slice_equals_numpys(tmp_path, where):
    values = {"x": RNG.normal(size=(5, 40, 1100)).astype(np.float32), "y": RNG.random((7, 3))}
    url = f"{'' if where == 'local' else where}{tmp_path}/m.safetensors"
    with fsspec.open(url, "wb") as file:
        file.write(save(values))
    for name, tensor in _safetensors.tensors(url).items():
        for _ in range(40):
            bounds = [
                sorted(RNG.integers(n + 1, size=2)) if RNG.random() < 0.6 else (0, n)
                for n in tensor.shape
            ]
            index = tuple(slice(int(a), int(b)) for a, b in bounds)
            np.testing.assert_array_equal(_safetensors.read(tensor, index), values[name][index])


def test_an_index_names_the_files_of_the_model(folder):
    save_file(FIRST, folder / "consolidated.safetensors")
    with pytest.raises(xo.ConfigError, match=r"in both .*consolidated.*model-1"):
        _safetensors.tensors(folder)
    names = {name: f"model-{1 + (name in SECOND)}.safetensors" for name in MODEL}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    assert _safetensors.tensors(folder).keys() == MODEL.keys()
    (folder / "model-2.safetensors").unlink()
    with pytest.raises(xo.ConfigError, match="model-2"):
        _safetensors.tensors(folder)


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b"version https"])
def test_a_damaged_file_is_named(folder, damage):
    path = folder / "model-1.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(xo.ConfigError, match=r"model-1\.safetensors cannot be read"):
        _safetensors.tensors(folder)
