"""OpenAI's JSON fields, which the HTTP server and the Triton model share."""
