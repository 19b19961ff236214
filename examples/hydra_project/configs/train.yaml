defaults:
  - _self_
  - model: regressor
  - data: sums
  - trainer: ddp
  - callbacks: default

seed: 0
output_dir: ${hydra:runtime.output_dir}
