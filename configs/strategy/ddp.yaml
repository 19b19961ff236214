_target_: lightning.pytorch.strategies.DDPStrategy
