"""What is built on the runner: triage, the hunt, the operator sweep, the contract check, timing and the gate."""
