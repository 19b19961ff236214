defaults:
  - dszero
  - _self_

pipeline:
  stages: 2
