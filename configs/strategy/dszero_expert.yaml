defaults:
  - dszero
  - _self_

parallel:
  expert: 2
