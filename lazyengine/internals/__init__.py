"""Our uses of other libraries' private names, in one module for each library.

An upgrade may rename any of them, and the Hub upgrades ``spaces`` and Gradio under a running Space. So each
module lists the names that each feature needs, and the feature checks them when it starts. Ruff refuses such
names elsewhere. What to do with a name's value is the caller's decision.
"""
