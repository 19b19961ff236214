defaults:
  - dszero
  - _self_

stage: 2
offload:
  optimizer: cpu
