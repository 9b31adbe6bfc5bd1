"""The target `coreml`: what the Core ML delegate computes, simulated or on a Mac."""
