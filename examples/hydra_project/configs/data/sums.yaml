_target_: regression.Sums
batch_size: 16
