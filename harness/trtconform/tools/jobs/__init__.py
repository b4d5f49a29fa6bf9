"""Run there, judge here: writing a job for another machine, and judging what that has recorded."""
