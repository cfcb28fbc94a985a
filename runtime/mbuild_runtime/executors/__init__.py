"""Executors run the scheduler's steps on one kind of hardware."""
