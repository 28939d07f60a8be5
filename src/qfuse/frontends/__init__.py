"""From a framework's model to our graph. Only these packages know a framework."""
