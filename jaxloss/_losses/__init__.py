"""A file for each family: public functions, forward definitions and gradient rules."""
