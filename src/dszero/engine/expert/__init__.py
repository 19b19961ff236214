"""Expert parallelism: neighbouring ranks each have some of a layer's experts, and send each other their tokens."""
