# yaml-language-server: $schema=schema.json
name: starter
entry: train:train  # the function `train` in train.py, beside this file

cluster:
  platform: cpu  # or gpu, tpu, auto
  devices: 2

mesh: {data: 2}

params:
  steps: 200
  batch: 64

sweep:  # one case for each value, all on the same workers
  params.lr: [1e-2, 1e-1]

results_dir: runs/${name}
