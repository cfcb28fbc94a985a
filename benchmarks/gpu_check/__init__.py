"""`make gpu-check`: everything that needs a GPU, as one command that needs no network."""
