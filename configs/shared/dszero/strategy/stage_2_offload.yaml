# @package trainer.strategy
defaults:
  - default@_here_
  - _self_

stage: 2
offload:
  optimizer: cpu
