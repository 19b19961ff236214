"""Parameters that a rank does not hold in full: their storage, their all-gather, and the guard around them."""
