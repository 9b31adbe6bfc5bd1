"""Reads and edits FlatBuffers by their schemas."""
