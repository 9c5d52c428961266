"""Images in a conversation: decodes them, and runs the model's processor before the lease."""
