_target_: regression.Regressor
width: 64
lr: 0.01
