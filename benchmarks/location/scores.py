"""Scores the records, and prints the tables."""

import math
import statistics
from collections import Counter, defaultdict

WANTED_TOP1 = 0.97
_CAUGHT = 0.9


def credit(fault, faults, answers, extra):
    """With n faults, top-1 allows n answers and top-3 two more. Repeats of a right one are free.

    An answer that spans several layers earns the chance of picking the right one among them.
    Returns that, and the answer.
    """
    left, named = len(faults) + extra, set()
    for answer in answers:
        modules = set(answer["modules"])
        hits = {i for i, f in enumerate(faults) if modules & set(f["modules"])}
        if hits and hits <= named:
            continue
        if faults.index(fault) in hits:
            own = len(modules & set(fault["modules"]))
            return min((own + extra) / len(modules), 1), answer
        named |= hits
        if not (left := left - 1):
            break
    return 0, None


def outcomes(records, tool):
    """Each planted fault, with its record, its top-1 and top-3 credit, and the answer."""
    for record in records:
        if "answers" in (own := record["tools"].get(tool, {})):
            for fault in record["faults"]:
                first, answer = credit(fault, record["faults"], own["answers"], 0)
                third, _ = credit(fault, record["faults"], own["answers"], 2)
                yield record, fault, first, third, answer


def false_alarms(records, tool):
    """A peer has no verdict. It gets, for each target, the highest bar that 90% of faults pass."""
    runs = [(r, r["tools"][tool]) for r in records if "answers" in r["tools"].get(tool, {})]
    healthy = [(record, own) for record, own in runs if not record["faults"]]
    if tool == "numgap":
        return sum(own["alarm"] for _, own in healthy), len(healthy)

    def worst(own):
        return own["answers"][0]["drop_db"] if own["answers"] else 0

    def bar(target):
        drops = sorted(worst(own) for r, own in runs if r["faults"] and r["target"] == target)
        return drops[int(len(drops) * (1 - _CAUGHT))] if drops else math.inf

    return sum(worst(own) >= bar(r["target"]) for r, own in healthy), len(healthy)


def _percent(values):
    return f"{statistics.fmean(values):.1%}" if values else ""


def _table(*rows):
    print(f"\n| {' | '.join(rows[0])} |\n" + "|---" * len(rows[0]) + "|")
    for row in rows[1:]:
        print(f"| {' | '.join(map(str, row))} |")


def _overall(records, tool):
    found = list(outcomes(records, tool))
    causes = [bool(a) and a["cause"] in f["causes"] for _, f, *_, a in found if tool == "numgap"]
    seconds = {
        id(r): r["tools"][tool]["seconds"] / r["tools"]["numgap"]["seconds"] for r, *_ in found
    }
    return [
        tool,
        len(found),
        *(_percent([outcome[i] for outcome in found]) for i in (2, 3)),
        _percent([answer is not None for *_, answer in found]),
        _percent(causes),
        "{} of {}".format(*false_alarms(records, tool)),
        f"{statistics.median(seconds.values()):.2f}" if seconds else "",
    ]


def _groups(record, fault):
    decade = int(math.log10(fault["size"]))
    yield 0, fault["kind"].capitalize()
    yield 1, "Size " + ("10 to 100", "100 to 1,000", "over 1,000")[min(decade, 3) - 1]
    yield 2, f"{len(record['faults'])} at once"
    yield 3, f"`{record['target']}`"
    if record["model"].startswith(("minilm", "resnet")):
        yield 4, "Pretrained"


def report(records):
    """Whether numgap meets its bars."""
    tools = list(dict.fromkeys(tool for record in records for tool in record["tools"]))
    header = ["Tool", "Faults", "Top-1", "Top-3", "In its span", "Cause", "False alarms", "Time"]
    _table(header, *(_overall(records, tool) for tool in tools))
    # A peer fails on some builds, so the tools are compared on those that all of them answer.
    shared = [r for r in records if all("answers" in r["tools"].get(t, {}) for t in tools)]
    _table(["On shared builds", *header[1:]], *(_overall(shared, tool) for tool in tools))

    groups = defaultdict(lambda: defaultdict(list))
    for tool in tools:
        for record, fault, first, *_ in outcomes(shared, tool):
            for group in _groups(record, fault):
                groups[group][tool].append(first)
    rows = [
        [name, len(own["numgap"]), *(_percent(own[tool]) for tool in tools)]
        for (_, name), own in sorted(groups.items())
    ]
    _table(["Top-1 of", "Faults", *tools], *rows)
    ours = [first for _, _, first, *_ in outcomes(shared, "numgap")]
    for tool in tools[1:]:
        pairs = zip(ours, outcomes(shared, tool), strict=True)
        wins = sum(first == 1 and not own for own, (_, _, first, *_) in pairs)
        print(f"Faults that numgap misses and {tool} puts first: {wins}")

    healthy = Counter(record["target"] for record in records if not record["faults"])
    print("\nHealthy builds:", ", ".join(f"{n} {target}" for target, n in sorted(healthy.items())))
    failures = (
        f"{tool}: {own['failure'][:90]!r}"
        for record in records
        for tool, own in record["tools"].items()
        if "failure" in own
    )
    for failure, count in Counter(failures).items():
        print(f"Not scored, {count} times: {failure}")
    found = list(outcomes(records, "numgap"))
    print(f"Wrong answers beside planted faults: {_list_mistakes(records, found)}")
    top1 = statistics.fmean(outcome[2] for outcome in found)
    return top1 >= WANTED_TOP1 and not false_alarms(records, "numgap")[0]


def _list_mistakes(records, found):
    for record, fault, first, _, answer in found:
        if not first or answer["cause"] not in fault["causes"]:
            what = f"{fault['kind']} ({fault['detail']}) in {fault['modules']}"
            how = f"Cause {answer['cause']}" if first else "Missed"
            print(
                f"{how}: {record['model']}, {record['target']}: {what}, {fault['size']:.3g} floors"
            )
    count = 0
    for record in records:
        planted = {module for fault in record["faults"] for module in fault["modules"]}
        for answer in record["tools"]["numgap"]["answers"]:
            if planted.isdisjoint(answer["modules"]):
                count += bool(planted)
                place = f"{record['model']}, {record['target']}: {answer['modules']}"
                print(f"{'Wrong' if planted else 'False alarm'}: {place} {answer['text']}")
    return count
