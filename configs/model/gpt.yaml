_target_: dszero.recipes.GPT
layers: 2
width: 128
heads: 4
context: ${oc.select:data.length,64}
lr: 5.0e-3
weight_decay: 0.1
