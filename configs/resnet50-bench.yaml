# yaml-language-server: $schema=schema.json
#
# Images per second of ResNet-50 on synthetic ImageNet-sized batches. It needs xla_orch[torch].
# Run it before and after an upgrade, into two folders, and give both to `xla-orch compare`.
# The sizes here suit a CPU. On eight accelerators:
#   xla-orch run configs/resnet50-bench.yaml cluster.devices=8 mesh.data=8 \
#       params.batch=1024 params.steps=200 params.dtype=bfloat16
name: resnet50-bench
entry: xla_orch.workloads.resnet:train

cluster:
  platform: auto
  devices: 1

mesh: {data: 1}

params:
  depth: 50
  width: 64
  data: synthetic
  size: 224
  classes: 1000
  batch: 4
  steps: 20
  lr: 0.001

results_dir: runs/resnet50-bench
