"""Stage 2: the intermediate representation, from lazy arrays and scalar expressions to scheduled loops."""
