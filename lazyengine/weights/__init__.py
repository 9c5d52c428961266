"""Reads a checkpoint's files into one arena of host memory, in the layout that the kernels use."""
