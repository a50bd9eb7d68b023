"""Stopping when a scheduler or the user asks, so that no work is lost."""

import atexit
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from dptrain.errors import StoppedError

log = logging.getLogger(__name__)

# The caller may ignore these, as `nohup` does. They also tend to come again: a hang-up from both the
# terminal and the shell, and SIGXCPU after every further second of work.
_WARNINGS = (signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)
SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *_WARNINGS)
MAX_TIME = "--max-time"
REASONS = (*(number.name for number in SIGNALS), MAX_TIME)


class Stop:
    """Listens for requests to stop. They end the process at once, except while there is unsaved work.

    Attributes:
        reason: One of `REASONS`, once a request has come.
        started: When the command began, by `time.monotonic`.
    """

    def __init__(self) -> None:
        self.reason: str | None = None
        self.started = time.monotonic()
        self._is_deferred = False

    @contextmanager
    def listening(self, seconds: float | None) -> Iterator[None]:
        """Take signals as requests, and the passing of `seconds` too."""
        ignored = [number for number in _WARNINGS if signal.getsignal(number) == signal.SIG_IGN]
        old_handlers = {
            number: signal.signal(number, self._on_signal) for number in SIGNALS if number not in ignored
        }
        timer = threading.Timer(seconds or 0, self._request, [MAX_TIME])
        if seconds is not None:
            timer.start()
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        old_wakeup_fd = signal.set_wakeup_fd(write_end)
        threading.Thread(target=self._watch, args=[read_end], daemon=True).start()
        try:
            yield
        finally:
            timer.cancel()
            signal.set_wakeup_fd(old_wakeup_fd)
            os.close(write_end)
            for number, handler in old_handlers.items():
                may_repeat = self.reason is not None and number in _WARNINGS
                signal.signal(number, (lambda *_: None) if may_repeat else handler)
            atexit.register(_keep_exit_status)

    def defer(self, is_deferred: bool) -> None:
        """Say whether there is work to save, so that a request must wait for the end of a step."""
        self._is_deferred = is_deferred
        if self.reason is not None:
            self._request(self.reason)

    def _watch(self, pipe: int) -> None:
        """Take signals in a thread of its own.

        Python's handlers cannot run while the main thread waits in C++, as it does for another process.
        """
        while numbers := os.read(pipe, 1):
            if numbers[0] in SIGNALS and not self._is_deferred:
                self._request(signal.Signals(numbers[0]).name)
        os.close(pipe)

    def _on_signal(self, number: int, frame: object) -> None:
        # torchrun passes on a Ctrl-C that its processes have already had from the terminal.
        if number == signal.SIGINT and self.reason == "SIGINT" and "RANK" not in os.environ:
            raise KeyboardInterrupt
        self._request(signal.Signals(number).name)

    def _request(self, reason: str) -> None:
        self.reason = self.reason or reason
        if not self._is_deferred:
            log.warning(f"Stopped by {reason} while starting or compiling. Run the same command to go on.")
            os._exit(StoppedError.status)  # an exception would wait for the C++ compiler


def _keep_exit_status() -> None:
    """Keep a repeated signal or a closed terminal from changing the status with which Python exits."""
    for number in _WARNINGS:
        signal.signal(number, signal.SIG_IGN)  # Python drops its handlers well before torch is unloaded
    try:
        sys.stderr.flush()
    except OSError:  # Python would fail in the same way, and exit with 120
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
