"""Other tools' files. Nothing here imports torch or a runtime."""
