"""Runs a `.pte` on ExecuTorch's aarch64 libraries, under QEMU's emulation of an Arm core."""
