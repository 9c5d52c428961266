"""The `lazyengine` command."""
