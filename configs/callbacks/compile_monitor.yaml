compile_monitor:
  _target_: dszero.callbacks.CompileMonitor
  every_n_steps: null
