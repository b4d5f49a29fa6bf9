"""Finding whose fault a failure is, and the smallest graph that shows it."""
