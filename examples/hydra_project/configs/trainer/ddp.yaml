_target_: lightning.pytorch.Trainer
strategy: ddp
accelerator: auto
devices: 2
max_epochs: 2
log_every_n_steps: 4
default_root_dir: ${output_dir}
