"""Makes the micro-batches of a pipeline look like one Lightning batch: losses, logs, metrics and outputs."""
