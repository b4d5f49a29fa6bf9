"""What an output is held against: the oracle and the baseline, or a golden."""
