"""The screen that `print(result)` gives: that of the result's command, with its defaults."""

from __future__ import annotations

from rich.console import RenderableType

from numgap.render import delegation_screen, profile_screen, terminal, training_log
from numgap.render.repair import repair
from numgap.render.reproducer import reproducer
from numgap.render.side_by_side import side_by_side
from numgap.render.text import offscreen
from numgap.results.comparison import Comparison
from numgap.results.delegation import Delegation
from numgap.results.profile import Profile
from numgap.results.repair import Repair
from numgap.results.reproducer import Reproducer
from numgap.results.side_by_side import SideBySide
from numgap.results.training.log import TrainingLog, summary_of
from numgap.results.training.log_diff import LogDiff

_TOP = 10


def screen_text(result: object) -> str:
    return offscreen(*_parts(result))


def _parts(result: object) -> list[RenderableType]:
    match result:
        case Comparison():
            return [terminal.comparison(result)]
        case SideBySide():
            return [side_by_side(result)]
        case Repair():
            return [repair(result)]
        case Reproducer():
            return [reproducer(result)]
        case Delegation():
            return [delegation_screen.summary(result, _TOP, [])]
        case Profile():
            analysis = ["", *_parts(result.comparison)] if result.comparison else []
            return [profile_screen.profile(result, ("op", "module", "line"), _TOP), *analysis]
        case TrainingLog():
            return [training_log.summary(summary_of(result))]
        case LogDiff():
            return [training_log.difference(result)]
    raise TypeError(f"A {type(result).__name__} has no screen.")
