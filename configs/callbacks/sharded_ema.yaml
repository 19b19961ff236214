sharded_ema:
  _target_: dszero.callbacks.ShardedEMA
  decay: 0.999
  every_n_steps: 1
  validate: true
