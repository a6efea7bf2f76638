"""What `false` in the file of `up --config` assumes of SGLang's switches."""

import argparse

from sglang.srt.server_args import ServerArgs

from kvferry.launch.engines.flags import SGLANG_NEGATABLE


def test_every_switch_that_has_a_no_form_is_listed():
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    switches = [one for one in parser._actions if isinstance(one, argparse.BooleanOptionalAction)]
    assert {one.option_strings[0].removeprefix("--") for one in switches} <= set(SGLANG_NEGATABLE)
    assert switches
