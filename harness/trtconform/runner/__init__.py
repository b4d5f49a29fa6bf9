"""Build, run and judge: the only loop."""
