import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

torch = pytest.importorskip("torch")


def test_a_data_loader_with_processes_of_its_own(new_cluster):
    cluster = new_cluster(devices=4)  # other tests check that the shared workers have no torch

    def make(shard):
        data = torch.utils.data
        rows = data.TensorDataset(torch.arange(12).bfloat16(), torch.arange(12))
        own = data.DistributedSampler(rows, shard.count, shard.index, shuffle=False)
        return data.DataLoader(rows, batch_size=3, sampler=own, num_workers=1)

    batches = list(cluster.mesh({"data": 2, "model": 2}).feed(make, P("data")))
    assert [x.dtype.name for x in batches[0]] == ["bfloat16", "int32"]
    for leaf in range(2):
        found = [batch[leaf].tolist() for batch in batches]
        np.testing.assert_array_equal(found, [[0, 2, 4, 1, 3, 5], [6, 8, 10, 7, 9, 11]])
