"""The Gradio chat page, as a view of the token stream."""

from lazyengine.serve.chat.interface import chat_fn, chat_interface

__all__ = ["chat_fn", "chat_interface"]
