"""What counts as a change of the chat template."""

from types import SimpleNamespace

import pytest

from kvferry.hidden.data.encoder import RecordEncoder
from kvferry.hidden.data.source import RecordSource
from kvferry.hidden.export.staleness import Staleness
from tests.hidden.data.shapes import SAILOR, WITH_TOOLS


@pytest.fixture(scope="module")
def compare(models):
    from transformers import AutoTokenizer

    tokenizer, source = AutoTokenizer.from_pretrained(models.llama()), RecordSource([SAILOR])
    no_engine = SimpleNamespace(info=lambda: SimpleNamespace(max_tokens=4096))

    def digest_is_kept_and_reason(*templates):
        old, new = (
            RecordEncoder(no_engine, tokenizer=tokenizer, chat_template_kwargs=options)
            for options in ({"chat_template": template} for template in templates)
        )
        folder = SimpleNamespace(tokens=lambda index: old.encode(source[index]))
        then, now = Staleness(source, old, folder), Staleness(source, new, folder)
        return then.template_digest == now.template_digest, now.reason(0)

    return digest_is_kept_and_reason


@pytest.mark.parametrize(
    "dates",
    [
        ("30 Sep 2025", "01 Oct 2025"),
        ("2025-09-30", "2025-10-01"),
        ("May 9, 2025", "June 10, 2025"),
    ],
)
def test_todays_date_is_no_change(compare, dates):
    assert compare(*(f"Today: {date}\n{WITH_TOOLS}" for date in dates)) == (True, "")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (("{{ suffix }}", "."), "the record now gives other tokens"),
        (("<call>", "<tool>"), ""),
        (("<think>", "<thought>"), ""),
    ],
)
def test_any_other_change_makes_stale_the_samples_that_show_it(compare, change, reason):
    assert compare(WITH_TOOLS, WITH_TOOLS.replace(*change)) == (False, reason)
