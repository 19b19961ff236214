_target_: dszero.DSZeroStrategy
stage: null # 2, unless the DeepSpeed config names another.
checkpoint:
  format: full
  async_save: false
  exclude_frozen: false
gather_gradients: auto
deepspeed: null # A section, or the path of a ds_config.json.
timeout: null
process_group_backend: null
