"""Building and running an engine. What it did goes into a recording, with no opinion."""
