"""`mbuild compile` and `mbuild inspect`, which drive the other packages."""
