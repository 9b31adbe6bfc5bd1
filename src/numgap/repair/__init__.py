"""Searches for a recipe that repairs a model, and checks it on the target."""
