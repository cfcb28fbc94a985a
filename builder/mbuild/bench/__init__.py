"""`mbuild bench`: one workload against mbuild and any other OpenAI-compatible server."""
