# Any other argument of Lightning's Trainer can be set too.
_target_: lightning.pytorch.Trainer
accelerator: auto
devices: null # Two, where the machine has two GPUs or, without any, two cores.
precision: 32-true
max_steps: 300
max_epochs: null
accumulate_grad_batches: 1
gradient_clip_val: null
val_check_interval: 100
check_val_every_n_epoch: null
limit_val_batches: 8
num_sanity_val_steps: 0
log_every_n_steps: 10
default_root_dir: ${run_dir}
