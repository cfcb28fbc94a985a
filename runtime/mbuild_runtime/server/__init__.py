"""The HTTP server. Each API that it speaks, such as OpenAI's, is a dialect."""
