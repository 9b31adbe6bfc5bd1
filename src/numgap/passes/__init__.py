"""Changes to a program: the actions of recipes, and quantization schemes."""
