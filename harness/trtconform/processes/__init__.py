"""Starting, watching and talking to MPI ranks."""
