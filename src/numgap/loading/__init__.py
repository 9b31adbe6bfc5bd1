"""Users' models and samples."""
