"""Building engines from graphs, and running them."""
