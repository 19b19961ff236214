gradient_monitor:
  _target_: dszero.callbacks.GradientMonitor
  every_n_steps: null
  depth: null
