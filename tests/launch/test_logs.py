from kvferry.launch.logs import EngineLog, find_cause

CORE = "(EngineCore pid=12) ERROR 01-02 03:04:05 [core.py:1138] "
ECHO = (
    "(APIServer pid=9) Traceback (most recent call last):\n"
    "(APIServer pid=9)     raise RuntimeError(\n"
    "(APIServer pid=9) RuntimeError: Engine core initialization failed. See root cause above.\n"
)


def test_the_inner_process_has_the_cause():
    log = (
        "WARNING 01-02 03:04:01 [import_utils.py:7] ImportError: an optional library\n"
        f"{CORE}Traceback (most recent call last):\n"
        f"\x1b[0;36m{CORE}\x1b[0mValueError: no memory\n{ECHO}"
    )
    assert find_cause(log) == ["ValueError: no memory"]


def test_our_own_error_is_preferred():
    log = f"{CORE}kvferry.errors.ConfigError: no such transport\n\nKeyError: 'later'\n{ECHO}"
    assert find_cause(log) == ["kvferry.errors.ConfigError: no such transport"]


def test_a_message_of_several_lines():
    lines = ["pydantic_core.ValidationError: 1 validation error", "  Value error, too long"]
    assert find_cause("\n".join(f"(APIServer pid=9) {line}" for line in lines)) == lines


def test_a_usage_error_is_shown_without_the_usage():
    assert find_cause("usage: x [-h]\n  [--a]\nx: error: bad flag\n") == ["x: error: bad flag"]


def test_without_an_exception_the_last_lines_are_shown():
    assert find_cause("line\n" * 50 + "Illegal instruction\n\n")[-2:] == [
        "line",
        "Illegal instruction",
    ]


def test_an_earlier_life_is_not_read(tmp_path):
    log = EngineLog(tmp_path / "engine.log")
    for text in (b"Loading weights took 1 s\nValueError: old\n", b"\xff new\n"):
        with log.begin() as file:
            file.write(text)
    assert (log.cause(), log.stage()) == (["\ufffd new"], "importing vLLM")
