defaults:
  - dszero
  - _self_

parallel:
  sequence: 2
