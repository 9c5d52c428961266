"""The HTTP API on Ray Serve: a router in front of replicas."""
