"""The engine: it turns requests into jobs, and runs them in the step loop."""
