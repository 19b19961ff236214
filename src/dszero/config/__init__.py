"""Settings: their schema, and their translation into DeepSpeed's dict. Pure functions, without torch."""
