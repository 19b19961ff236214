"""Maps between floating-point dtypes and their names."""

import torch

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
HALF_DTYPES = {"bf16-true": torch.bfloat16, "16-true": torch.float16}
