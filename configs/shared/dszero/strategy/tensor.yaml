# @package trainer.strategy
defaults:
  - default@_here_
  - _self_

parallel:
  tensor: 2
