"""Stage 1: traces torch code into lazy arrays, and records the Python state that the code reads."""
