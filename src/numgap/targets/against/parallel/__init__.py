"""A second implementation that several ranks run together: DDP, FSDP2 or tensor parallelism."""
