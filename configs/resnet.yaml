# yaml-language-server: $schema=schema.json
#
# A small PyTorch ResNet on scikit-learn's digits. It needs xla_orch[torch]. For your own images,
# name an .npz file, or a folder with a subfolder for each class:
#   xla-orch run configs/resnet.yaml params.data=photos params.size=64
name: resnet
entry: xla_orch.workloads.resnet:train

cluster:
  platform: cpu
  devices: 2

mesh: {data: 2}

params:
  depth: 10
  width: 16
  batch: 64
  steps: 200
  lr: 0.1

checkpoint:
  every: 100
  required: false  # on nodes that share no folder, train without

results_dir: runs/resnet
