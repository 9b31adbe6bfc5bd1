"""The reference graph, its evaluator, the traits of operators, and the store for tensors."""
