overflow_monitor:
  _target_: dszero.callbacks.OverflowMonitor
  max_skipped_in_a_row: 25
  every_n_steps: null
