"""What the tests share: miniature checkpoints, references, and a way to run the CLI."""
