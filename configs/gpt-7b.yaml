# yaml-language-server: $schema=schema.json
#
# A GPT of 7 billion parameters on 64 TPU chips, sharded by the planner. With no TPU:
#   xla-orch plan configs/gpt-7b.yaml
name: gpt-7b
entry: xla_orch.workloads.gpt:train

cluster:
  platform: tpu
  topology: v5e:8x8

mesh: {data: -1}

params:
  layers: 34
  width: 4096
  heads: 32
  context: 2048
  vocab: 32000
  dtype: bfloat16
  remat: true
  batch: 128
  lr: 3e-4
  sample: 0
  shardings: auto

results_dir: runs/gpt-7b
