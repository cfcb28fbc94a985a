"""OpenAI's request and response formats, which the HTTP server and the Triton model share."""
