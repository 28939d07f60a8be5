"""From a partition of the graph to kernel steps, with its sizes left open as symbols."""
