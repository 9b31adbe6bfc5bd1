"""The report as one HTML file. The page's own code is in `assets`."""
