defaults:
  - dszero
  - _self_

stage: auto
