"""Says how each optimizer's state is sharded, and puts it there."""
