"""An event loop whose time passes at once, so that the real service lives through hours in a fraction of a second."""

import asyncio
import time
from unittest.mock import patch

_EPOCH = 1_800_000_000.0
_NAP_SECONDS = 45


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now, self._selector = 1000.0, self
        # Until this time, and while that says so, timers fire late, as on a machine that naps.
        self.naps_until, self.may_nap = 0.0, lambda: False

    def time(self):
        return self._now

    def select(self, timeout):
        assert timeout is not None, "every task waits for ever"
        nap = min(_NAP_SECONDS, self.naps_until - self._now) if timeout and self.may_nap() else 0
        self._now += max(timeout, nap)
        return []

    def _process_events(self, _):
        pass

    def _write_to_self(self):
        pass

    def run_in_executor(self, _, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def run(work):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        loop = runner.get_loop()
        with patch.object(time, "time", lambda: _EPOCH + loop.time()), patch.object(time, "monotonic", loop.time):
            return runner.run(work)
