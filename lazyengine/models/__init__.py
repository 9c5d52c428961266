"""The native decoder, and the model families that it runs, each as a description."""
