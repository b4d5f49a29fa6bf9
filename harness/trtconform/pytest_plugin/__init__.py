"""The pytest plugin. What pytest imports at start-up uses only pytest and the standard library."""
