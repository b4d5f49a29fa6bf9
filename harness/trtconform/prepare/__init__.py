"""From a case to all that a run needs: the graphs to build, the steps, and the checklist."""
