"""ExecuTorch's Qualcomm back end, on the x86 emulator of the Hexagon tensor processor (HTP)."""
