"""The engines that `mbuild serve` and `mbuild run` compile from a hub name or a checkpoint."""
