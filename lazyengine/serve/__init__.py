"""Serves engines to others: a chat page, the HTTP API and an MCP tool, on one port or on Ray Serve."""
