# yaml-language-server: $schema=schema.json
#
# A larger GPT on 8 NVIDIA GPUs, on one host or several. Nodes need xla_orch[gpu].
#   xla-orch run configs/gpt-gpu.yaml params.text=book.txt
# On one GPU, add: cluster.devices=1 mesh.data=1 mesh.model=1
name: gpt-gpu
entry: xla_orch.workloads.gpt:train

cluster:
  platform: gpu
  devices: 8
  preflight: drop  # take other nodes in place of unfit ones

mesh: {data: 4, model: 2}

params: {layers: 8, width: 512, heads: 8, context: 256, batch: 64, steps: 1000, lr: 1e-3, dtype: bfloat16}

results_dir: runs/gpt-gpu
