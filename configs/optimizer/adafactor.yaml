_target_: torch.optim.Adafactor
