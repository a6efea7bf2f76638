"""The manual names what the code has, and its links lead somewhere."""

import json
import re
from pathlib import Path

import msgspec
import pytest

from kvferry.engines.sglang.settings import SglangSettings
from kvferry.engines.vllm.settings import VllmSettings
from tests.released.surface import commands

ROOT = Path(__file__).parents[2]
COMMANDS = commands()
PAGES = {
    "up": ["up", "deployment", "router"],
    "router": ["router"],
    "logs": ["deployment"],
    "down": ["deployment"],
    "lora": ["lora"],
    "status": ["monitoring"],
    "drain": ["operating"],
    "role": ["operating"],
    "doctor": ["doctor"],
    "bench": ["fault-tolerance", "performance", "sizing"],
    "capture": ["hidden-states"],
}


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


@pytest.mark.parametrize("command", COMMANDS)
def test_each_flag_is_on_its_commands_page(command):
    named = set(re.findall(r"--[a-z-]+", "".join(map(page, PAGES[command.split()[0]]))))
    spellings = [{*one.opts, *one.secondary_opts} for one in COMMANDS[command].params]
    assert [one for one in spellings if min(one).startswith("--") and not one & named] == []


@pytest.mark.parametrize(("name", "settings"), [("vllm", VllmSettings), ("sglang", SglangSettings)])
def test_an_engines_table_has_its_settings_and_their_defaults(name, settings):
    section = page(name).partition("## Settings")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.MULTILINE)
    shown = {key: cell.strip("`") for keys, cell in rows for key in re.findall(r"\w+", keys)}
    defaults = msgspec.structs.asdict(settings())
    assert shown.keys() == defaults.keys()
    for key, default in defaults.items():
        if default is not None:
            assert (shown[key] if isinstance(default, str) else json.loads(shown[key])) == default


def test_the_table_of_variables_has_those_of_the_source():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    listed = re.findall(r"^\| `(KVFERRY_\w+)`", page("deployment"), re.MULTILINE)
    assert set(listed) == set(re.findall(r"\bKVFERRY_[A-Z_]+", source))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages, broken = sorted((ROOT / "docs").glob("*.md")), []
    for path in [ROOT / "README.md", *pages]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = path.parent / name if name else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {name}#{anchor}")
    assert broken == []
    readme = (ROOT / "README.md").read_text()
    assert [one.name for one in pages if f"(docs/{one.name})" not in readme] == []
