"""Turns a caller's arguments into requests and the tokens into outputs, in the caller's process."""
