# yaml-language-server: $schema=schema.json
#
# A larger GPT on a TPU v5e slice of 4 hosts and 16 chips. Nodes need xla_orch[tpu].
#   xla-orch run configs/gpt-tpu.yaml params.text=book.txt
# On one host of 4 chips, add: cluster.topology=v5e:2x2 mesh.data=1
name: gpt-tpu
entry: xla_orch.workloads.gpt:train

cluster:
  platform: tpu
  topology: v5e:4x4

mesh: {data: 4, model: 4}

params: {layers: 8, width: 512, heads: 8, context: 256, batch: 64, steps: 1000, lr: 1e-3, dtype: bfloat16}

results_dir: runs/gpt-tpu
