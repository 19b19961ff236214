defaults:
  - dszero
  - _self_

stage: 3
offload:
  optimizer: cpu
  parameters: cpu
