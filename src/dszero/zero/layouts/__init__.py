"""One class for each way in which DeepSpeed stores a model. The code above them never asks for the stage."""
