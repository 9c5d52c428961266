"""The CPU and CUDA behind one interface: memory, events, graphs and copies."""
