"""How often the first answer is right on models that were written from public bug reports.

`expected.json` is model-labelled. Each truth was established by a plain script, without numgap.
A file's `build(healthy=True)` returns a twin that avoids the fault.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numgap
from numgap.api.request import quiet

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())
VERDICTS = {"fault": {"fault"}, "precision": {"precision"}, "either": {"fault", "precision"}}


def compare(path, case):
    words = case["options"].split()
    options = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
    try:
        with quiet(False):
            return numgap.compare(path, cache=False, **options)
    except numgap.NumgapError as error:
        print(f"{path.name}: {error}", file=sys.stderr)
        return None


def judge(name, folder, shows):
    """Whether the verdict is right, whether the line is, and whether the twin has a fault."""
    case, path = EXPECTED[name], HERE / "models" / f"{name}.py"
    twin = folder / f"{name}_twin.py"
    twin.write_text(path.read_text().replace("healthy=False", "healthy=True"))
    result, healthy = compare(path, case), compare(twin, case)
    lines = (
        [finding.lines[0].line for finding in result.findings if finding.lines] if result else []
    )
    verdicts = [each.verdict if each else "refused" for each in (result, healthy)]
    is_verdict = verdicts[0] in VERDICTS[case["kind"]]
    is_line = bool(lines) and lines[0] in case["lines"]
    cells = [name, case["kind"], verdicts[0], case["lines"], lines[:3], verdicts[1]]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if shows:
        print(result, healthy, sep="\n\n")
    return is_verdict, is_line, verdicts[1] == "fault"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(EXPECTED))
    parser.add_argument("--show", action="store_true", help="print each screen too")
    options = parser.parse_args()
    print("| Model | Kind | Verdict | Right lines | Lines found | Twin |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        scores = [judge(name, Path(folder), options.show) for name in options.names]
    right = sum(is_verdict and is_line for is_verdict, is_line, _ in scores)
    verdicts, lines, alarms = map(sum, zip(*scores, strict=True))
    print(f"\nOf {len(scores)}: {right} right ({verdicts} verdicts, {lines} lines).")
    print(f"False faults in their twins: {alarms}.")
    return 1 if alarms else 0


if __name__ == "__main__":
    sys.exit(main())
