# yaml-language-server: $schema=schema.json
#
# A small GPT on the manual that ships in Python. For your own text:
#   xla-orch run configs/gpt.yaml params.text=book.txt
name: gpt
entry: xla_orch.workloads.gpt:train

cluster:
  platform: cpu
  devices: 4
  cpus_per_worker: 0.25  # so that four workers fit a Ray cluster of two CPUs

mesh: {data: -1, model: 2}  # -1 takes the remaining devices

params:
  layers: 2
  width: 96
  heads: 4
  context: 32
  batch: 32
  steps: 400
  lr: 8e-3

checkpoint:
  every: 100
  required: false  # on nodes that share no folder, train without

results_dir: runs/gpt
