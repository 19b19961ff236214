defaults:
  - dszero
  - _self_

compile:
  method: deepcompile
