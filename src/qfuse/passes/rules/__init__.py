"""The rewrite rules, a file per family. `passes.fuse` applies the families in order."""
