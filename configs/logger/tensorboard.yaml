_target_: lightning.pytorch.loggers.TensorBoardLogger
save_dir: ${run_dir}
name: tensorboard
version: ""
