_target_: dszero.recipes.TextData
path: null # A UTF-8 file. By default, the text of Python's own help.
batch_size: 16
length: 64
validation_share: 0.1
