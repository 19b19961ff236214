_target_: torch.optim.AdamW
betas: [0.9, 0.95]
fused: true
