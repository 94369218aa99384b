"""Choose each column's role and bins."""
