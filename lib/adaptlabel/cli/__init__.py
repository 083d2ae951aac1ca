"""The commands. They parse arguments, call the public API and print. Nothing slow is imported until one runs."""
