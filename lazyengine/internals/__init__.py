"""Our uses of other libraries' private names, in one module for each library.

An upgrade may rename any of them, and the Hub upgrades ``spaces`` and Gradio under a running Space. So each
module lists the names that it needs, and they are checked at start-up.
"""
