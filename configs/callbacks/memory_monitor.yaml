memory_monitor:
  _target_: dszero.callbacks.MemoryMonitor
  every_n_steps: null
