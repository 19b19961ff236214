defaults:
  - dszero
  - _self_

compile:
  method: torch
