"""Builds reference graphs by tracing eager runs."""
