"""What exists only in a lease: the upload, the KV pool, graphs and the worker loop. Private."""
