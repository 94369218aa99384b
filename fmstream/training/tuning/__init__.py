"""Small trials in memory, and the search that chooses among them."""
