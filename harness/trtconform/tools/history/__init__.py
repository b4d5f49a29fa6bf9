"""The runs of a project so far, and what changed over them."""
