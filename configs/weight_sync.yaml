# yaml-language-server: $schema=schema.json
#
# Weights go from one mesh, split by rows, to another, split by columns.
name: weight_sync
entry: xla_orch.workloads.weight_sync:measure

cluster:
  platform: cpu
  devices: 4
  cpus_per_worker: 0.25  # so that four workers fit a Ray cluster of two CPUs

meshes:
  trainer: {data: 2}
  sampler: {model: 2}

params:
  size: 256MiB
  leaves: 16

sweep:
  params.streams: [1, 4, 8]

results_dir: runs/weight_sync
