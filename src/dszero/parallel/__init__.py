"""The transforms that parallelize a module, and the schedules that run a step."""
