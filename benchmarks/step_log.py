"""A `--scheduler-cls` that writes down when each engine step begins and ends."""

import os
import time

from vllm.v1.core.sched.scheduler import Scheduler


class LoggingScheduler(Scheduler):
    """Appends a line to the file in STEP_LOG for each step: its begin, its end and its tokens."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._log = os.open(os.environ["STEP_LOG"], os.O_WRONLY | os.O_APPEND)

    def schedule(self, *args, **kwargs):
        self._began_s = time.monotonic()
        return super().schedule(*args, **kwargs)

    def update_from_output(self, step, output):
        outputs, tokens = super().update_from_output(step, output), step.total_num_scheduled_tokens
        os.write(self._log, f"{self._began_s} {time.monotonic()} {tokens}\n".encode())
        return outputs
