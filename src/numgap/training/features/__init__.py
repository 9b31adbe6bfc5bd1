"""What is done with the tensors: the built-in features, and the loading of users' own."""
