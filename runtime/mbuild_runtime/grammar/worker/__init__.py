"""The code that runs in a grammar worker, and in the fork server that starts the workers."""
