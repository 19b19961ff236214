defaults:
  - dszero
  - _self_

stage: 1
