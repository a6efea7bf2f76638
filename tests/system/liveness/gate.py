"""Holds up a real engine's forward passes, by files, since a stuck engine takes no orders."""

import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from kvferry import TransferError
from kvferry.transfer import notices
from kvferry.transfer.client_connection import ClientConnection
from tests.support.waiting import wait_until


class Extension:
    """Runs inside an engine's worker."""

    def install_gate(self, folder):
        def pass_gate(*_):
            while (Path(folder) / "closed").exists():
                if permit := next(Path(folder).glob("permit-*"), None):
                    permit.unlink()
                    break
                (Path(folder) / "reached").touch()
                time.sleep(0.01)
            (Path(folder) / "reached").unlink(missing_ok=True)
            time.sleep(float((Path(folder) / "delay_s").read_text()))

        self.model_runner.model.register_forward_pre_hook(pass_gate)

    def set_cut_off(self, is_cut_off):
        """While it is, no connection to a sender opens, as behind a firewall."""
        if is_cut_off:
            self._cut = ExitStack()
            for kind in (ClientConnection, notices._Connection):
                self._cut.enter_context(mock.patch.multiple(kind, open=_refuse, is_open=False))
        else:
            self._cut.close()


def _refuse(connection):
    connection.close()
    raise TransferError("unreachable", f"cannot connect to {connection.sender}: cut off")


class Gate:
    """Blocks or slows down an engine's forward passes, through `Extension`."""

    def __init__(self, engine, folder):
        self._engine, self._folder = engine, folder
        self.slow_down(0)
        self._call("install_gate", str(folder))

    def _call(self, method, *args):
        self._engine.post("/collective_rpc", {"method": method, "args": args}).raise_for_status()

    @contextmanager
    def cut_off(self):
        self._call("set_cut_off", True)
        try:
            yield
        finally:
            self._call("set_cut_off", False)

    def slow_down(self, delay_s):
        (draft := self._folder / "draft").write_text(str(delay_s))
        draft.replace(self._folder / "delay_s")

    @contextmanager
    def closed(self, after_steps=0):
        for step in range(after_steps):
            (self._folder / f"permit-{step}").touch()
        (self._folder / "closed").touch()
        try:
            yield
        finally:
            (self._folder / "closed").unlink()

    def wait_reached(self):
        wait_until((self._folder / "reached").exists, "a step to reach the gate")

    def wait_passed(self):
        wait_until(lambda: not (self._folder / "reached").exists(), "the step to go on")
