"""One class for each of DeepSpeed's storage layouts, so that higher layers never branch on the ZeRO stage."""
