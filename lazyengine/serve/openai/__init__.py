"""OpenAI's HTTP API, as a view of the token stream."""
