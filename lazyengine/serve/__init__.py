"""Gradio and the command line. Private."""
