defaults:
  - dszero
  - _self_

parallel:
  tensor: 2
