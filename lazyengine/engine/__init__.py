"""One step on a device, whatever the backend: schedule it, run it, sample, and commit the tokens."""
