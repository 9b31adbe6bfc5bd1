"""Makes the README's picture: the first screen of MiniLM int8's report."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numgap

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests"))


def main():
    from browsing import chromium, opened, show

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", help="a stored run to show in its place")
    parser.add_argument("--out", default=ROOT / "docs" / "report.png")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        run = arguments.run or folder
        if arguments.run is None:
            # Relative, since the page shows the next command with the path as it was given.
            model = ROOT / "tests" / "cases" / "minilm_int8.py"
            numgap.compare(os.path.relpath(model), target="xnnpack", out=folder)
        report, size = numgap.report(run, out=folder), {"width": 1280, "height": 800}
        with opened(browser, report, size=size, device_scale_factor=1.5) as page:
            show(page, "overview")
            page.mouse.move(0, 0)
            page.screenshot(path=arguments.out)


if __name__ == "__main__":
    main()
