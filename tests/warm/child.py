"""A runtime's process that starts cold once, and warm after each failure or rest."""

import sys
from unittest import mock

from warm.python import warm_python

from numgap.targets.child import Child


class WarmChild(Child):
    _has_started = False

    def start(self):
        if self._has_started and self._process is None:
            with mock.patch.object(sys, "executable", warm_python()):
                return super().start()
        self._has_started = True
        return super().start()
