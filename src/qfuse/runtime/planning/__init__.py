"""From a stretch of the graph and its inputs' shapes to kernel steps at fixed addresses."""
