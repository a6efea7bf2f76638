"""No public function, class, argument, flag, route or setting goes away, or comes unnoticed."""

from tests.released.surface import KEPT, surface


def test_the_public_names_are_those_on_record():
    kept, now = set(KEPT.read_text().splitlines()), surface()
    assert sorted(kept - now) == [], "these were public, and must stay"
    assert sorted(now - kept) == [], "if these are meant to be: python -m tests.released.surface"
