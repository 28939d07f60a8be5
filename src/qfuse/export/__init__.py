"""A lowered graph in the formats of other runtimes."""
