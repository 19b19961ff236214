pipeline_monitor:
  _target_: dszero.callbacks.PipelineMonitor
  every_n_steps: null
