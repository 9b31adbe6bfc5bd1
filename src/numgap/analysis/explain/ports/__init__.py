"""The mistakes that people make when they write a model a second time."""
