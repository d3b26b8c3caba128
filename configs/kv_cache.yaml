# yaml-language-server: $schema=schema.json
#
# A paged KV cache goes to its workers' host memory and back: all of it, and chosen pages.
name: kv_cache
entry: xla_orch.workloads.kv_cache:measure

cluster:
  platform: cpu
  devices: 2

mesh: {model: -1}

params:
  pages: 64
  moved_pages: 16

sweep:
  params.layers: [2, 8, 32]
  params.dtype: [float32, bfloat16, float8_e4m3fn]

results_dir: runs/kv_cache
