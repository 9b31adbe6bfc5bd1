"""Kinds of training failure under `numgap.watch` and under `torch.autograd.detect_anomaly`.

numgap has no config, and must be right both on an idle step and on a logged one. A cost is the
time of a healthy step over that of the unwatched one; numgap's is that of an idle step.
"""

import argparse
import functools
import itertools
import logging
import sys
import warnings

import failure_trials as trials
import healthy_runs
from failure_kinds import FAILURES

import numgap

MARKS = {True: "right", False: "wrong", None: "-"}


def failures(batch_size):
    behind = 0
    print("| failure | step | layer | line | cost | detect_anomaly: step | line | cost |")
    print("|---" * 8 + "|")
    for name, failure in FAILURES.items():
        plain, idle = trials.plainly(failure, batch_size), trials.with_numgap(failure, batch_size)
        logged = trials.with_numgap(failure, batch_size, start=0)
        peer = trials.with_detect_anomaly(failure, batch_size)
        both = zip(trials.scores(failure, idle), trials.scores(failure, logged), strict=True)
        ours, theirs = [one and other for one, other in both], trials.scores(failure, peer)
        behind += any(its and not own for own, its in zip(ours, theirs, strict=True))
        step = "none" if peer.step is None else MARKS[theirs[0]]
        cells = [name.replace("_", " "), *(MARKS[score] for score in ours)]
        cells += [f"{idle.seconds / plain.seconds:.2f}", step]
        cells += [
            "-" if peer.step is None else MARKS[theirs[2]],
            f"{peer.seconds / plain.seconds:.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return behind


def real_spikes(losses):
    """Heavy-tailed data can make one: a loss of ten times the largest of the last 32."""
    return {n for n in range(32, len(losses)) if losses[n] > 10 * max(losses[n - 32 : n])}


def healthy(first_seed, runs, steps):
    """A run with a real spike does not count as one of the `runs`, but its other events do."""
    alarms = overflows = done = 0
    for seed in itertools.count(first_seed):
        if done == runs:
            break
        watching = functools.partial(numgap.watch, log_dir=None)
        watcher, losses = healthy_runs.train(seed, steps, watching)
        assert sum(losses[-30:]) < 1.1 * sum(losses[:30]), f"The run of seed {seed} gets worse."
        for event in watcher.events:
            print(f"seed {seed}: {event}")
        if spikes := real_spikes(losses):
            print(f"seed {seed} is not healthy: its loss spikes at the steps {sorted(spikes)}.")
        alarms += any(event.step not in spikes for event in watcher.events)
        done, overflows = done + (not spikes), overflows + len(watcher.overflow_steps)
    print(f"{alarms} false alarms in {runs} healthy runs; {overflows} steps overflowed.")
    return alarms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256, help="0 leaves out the failures")
    parser.add_argument("--seed", type=int, default=3000)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    logging.disable(logging.ERROR)
    # A scaler skips the first updates, which the schedule takes for a mistake.
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")
    behind = failures(options.batch) if options.batch else 0
    return 1 if behind + healthy(options.seed, options.runs, options.steps) else 0


if __name__ == "__main__":
    sys.exit(main())
