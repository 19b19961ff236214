defaults:
  - dszero
  - _self_

stage: 2
