"""From a diagnosis to a repaired model, or to a small script that shows the fault."""
