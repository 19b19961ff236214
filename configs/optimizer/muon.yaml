_target_: dszero.recipes.MuonWithAdamW
momentum: 0.95
ns_steps: 5
betas: [0.9, 0.95]
