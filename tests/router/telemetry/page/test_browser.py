"""The page as a reader sees it."""

import pytest

from tests.router.stubs import answer, hang, until
from tests.router.telemetry.page.scripted import BUSY_MINUTE, REUSE, engine, interval, percentiles

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script>&amp;'
FITS = "document.documentElement.scrollWidth <= document.documentElement.clientWidth"
NO_SIDE_SCROLL = (
    "[...document.querySelectorAll('.scroll')].every(box => box.scrollWidth <= box.clientWidth)"
)
BROKEN_TEXTS = """[...document.querySelectorAll('.totals dd, .outcomes .name')].filter(node => {
    const range = new Range();
    range.selectNodeContents(node);
    return range.getClientRects().length > 1 || node.scrollWidth > node.clientWidth;
}).map(node => node.textContent)"""


async def test_it_shows_the_fleet_and_follows_it(tab, router):
    await tab.open(router.url)
    await tab.wait_for("#state", "serving")
    assert await tab.texts(".totals dd") == ["2 of 2", "3", "0", "41", "39", "0", "2", "4", "0"]
    phases = await tab.texts("#first-token, #phases .count")
    assert phases == ["94.8 ms", "60.1 ms", "4.2 ms", "30.5 ms"]
    assert await tab.texts(".cache, .held") == ["12%", "7", "\N{EN DASH}", "\N{EN DASH}"]
    assert await tab.texts("#outcomes .name[data-tone=bad]") == ["checksum"]
    assert await tab.texts("#faults .age, #faults .url") == ["3 s ago", "router"]
    assert await tab.texts("#notice, #key-form, #filter") == []

    router.status["engines"][0].update(role="decode", state="down")
    await tab.wait_for("#decode small", "1 down, 1 ready")
    assert await tab.texts("#prefill .url") == []

    router.status["first_token_ms"]["decode"] = None
    await tab.wait_for("#first-token", "\N{EN DASH}")


async def test_it_shows_prefix_reuse_once_an_engine_reports_it(tab, router):
    await tab.open(router.url)
    await tab.wait_for("#state", "serving")
    assert await tab.texts(".reuse") == []

    router.status["prefill_tokens"] = {"computed": 300}
    await tab.wait_for("#hits", "0%")
    assert await tab.texts("#sources .count, #no-fetches") == ["300", "0", "0", "None yet."]
    assert await tab.texts("#predicted") == [""]

    router.status |= REUSE
    await tab.wait_for("#hits", "75%")
    assert await tab.texts("#predicted, #no-fetches") == [", predicted 70%"]
    shown = await tab.texts("#sources :is(.name, .count, .share)")
    assert " ".join(shown) == "computed 2,500 25% local 6,000 60% fetched 1,500 15%"
    assert await tab.texts("#fetches .name") == ["ok", "miss", "busy", "timeout"]
    assert await tab.texts(".reuse .name[data-tone=bad]") == ["timeout"]

    router.status["prefill_tokens"] = {"local": 123_456_789_012}
    await tab.display(320)
    await tab.wait_for("#hits", "100%")
    assert await tab.evaluate(FITS)


async def box_of(tab, selector):
    """What a path covers, as [left, top, width, height], in seconds and percent of the axis."""
    box = f"document.querySelector('{selector}').getBBox()"
    return await tab.evaluate(f"['x', 'y', 'width', 'height'].map(name => {box}[name])")


def with_history(router):
    """50 minutes, in which one engine was down and TTFT high for the 5 s up to 2,900 s."""
    usual = {"ttft_ms": percentiles(100, 150, 200), "prompt_tokens": 100, "cached_tokens": 50}
    intervals = {end_s: interval(end_s, **usual) for end_s in range(5, 3001, 5)}
    intervals[2900].update(ttft_ms=percentiles(300, 350, 400), engines_down=1, cached_tokens=20)
    router.status["uptime_s"] = 3001
    router.history.update(last_minute=BUSY_MINUTE, intervals=[*intervals.values()])


async def test_it_opens_with_the_history_and_the_last_minutes_figures(tab, router):
    with_history(router)
    await tab.open(router.url)
    await tab.wait_for("#when", "the last minute")
    assert await tab.texts("#charts b") == [
        *("80.5 ms", "240 ms", "12.3 s", "11.0 ms", "14.5 ms", "60.0 ms", "950 ms", "40", "9"),
        *("12.5 /s", "0.1 /s", "500 /s", "2,000 /s", "75%"),
    ]
    assert await tab.texts("#ttft :is(.top, .since)") == ["400 ms", "5 min ago"]
    assert await box_of(tab, "#ttft path.p50") == [0, 25, 300, 50]
    assert await box_of(tab, "#ttft path.outage") == [195, 0, 5, 100]
    assert await box_of(tab, "#itl path.p50") == [0, 0, 0, 0]

    plot = await tab.evaluate(
        "document.querySelector('#ttft svg').getBoundingClientRect().toJSON()"
    )
    x, y = plot["x"] + plot["width"] * 200 / 300, plot["y"] + 10
    await tab.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
    await tab.wait_for("#outage", "engines down: 1")
    assert await tab.texts("#ttft b, #cache-hits b") == ["300 ms", "350 ms", "400 ms", "45%"]
    await tab.call("Input.dispatchMouseEvent", type="mouseMoved", x=0, y=0)
    await tab.wait_for("#when", "the last minute")

    await tab.evaluate("document.querySelector('#span label:last-child').click()")
    await until(lambda: router.history_requests == 2)
    router.status["requests"] = 42
    await tab.wait_for("#requests", "42")
    router.status["requests"] = 43
    await tab.wait_for("#requests", "43")
    assert await box_of(tab, "#ttft path.p50") == [600, 25, 3000, 50]
    assert router.history_requests == 2  # Since no interval has ended.


async def test_the_history_follows_the_router_and_starts_again_with_it(tab, router):
    with_history(router)
    await tab.open(router.url)
    await tab.wait_for("#ttft .top", "400 ms")
    router.history["intervals"].append(interval(3005, ttft_ms=percentiles(1, 2, 2500)))
    router.status["uptime_s"] = 3005.5
    await tab.wait_for("#ttft .top", "3 s")
    router.status["uptime_s"] = 1
    router.history.update(last_minute=interval(1, 1), intervals=[])
    await tab.wait_for("#ttft b", "\N{EN DASH}")
    assert await box_of(tab, "#ttft path.p99") == [0, 0, 0, 0]


async def test_the_fleet_is_shown_even_if_the_history_cannot_be_read(tab, router):
    history, router.history = router.history, None
    await tab.open(router.url)
    await tab.wait_for("#no-history", "HTTP 404")
    assert await tab.texts("#state, #requests, #charts, #notice") == ["serving", "41"]
    router.history = history
    await tab.wait_for("#charts")
    assert await tab.texts("#no-history") == [""]


async def test_a_selection_outlasts_an_update(tab, router):
    await tab.open(router.url)
    await tab.wait_for(".url")
    await tab.evaluate("getSelection().selectAllChildren(document.querySelector('.url'))")
    router.status["engines"][0]["requests"] = 99
    await tab.wait_for(".requests", "99")
    assert await tab.evaluate("getSelection().toString()") == engine("prefill")["url"]


async def test_markup_is_shown_as_text(tab, router):
    router.status.update(
        state=MARKUP,
        engines=[engine("decode", url=MARKUP, state=MARKUP, models=[MARKUP])],
        pulls={MARKUP: 1},
        faults=[{"age_s": 0, "engine": MARKUP, "text": MARKUP}],
    )
    await tab.open(router.url)
    await tab.wait_for("#faults .text")
    assert await tab.texts("#state, .url, .models, .state, #outcomes .name, .text") == [MARKUP] * 7
    assert await tab.evaluate("[window.ran, document.querySelector('main img')]") == [None, None]


async def test_it_asks_for_the_key_and_keeps_it_in_the_tab(tab, router):
    router.key = "clé & 鍵"
    await tab.open(router.url)
    await tab.wait_for("#key-form")
    assert await tab.texts("#notice, #fleet") == []
    await tab.enter("wrong")
    await tab.wait_for("#notice", "refused that key")
    await tab.enter(router.key)
    await tab.wait_for("#state", "serving")
    places = "[location.href, Object.values(sessionStorage), localStorage.length, document.cookie]"
    assert await tab.evaluate(places) == [router.url, [router.key], 0, ""]

    await tab.open("about:blank")
    await tab.open(router.url)
    await tab.wait_for("#state", "serving")

    router.key = "changed"
    await tab.wait_for("#key-form")
    assert await tab.texts("#fleet") == []
    assert await tab.evaluate("sessionStorage.length") == 0


async def test_it_says_when_the_router_is_gone_and_recovers(tab, router):
    await tab.open(router.url)
    await tab.wait_for("#state", "serving")
    await router.stop()
    await tab.wait_for("#notice", "Cannot reach the router: the connection failed")
    assert await tab.texts(".stale #requests, #state") == ["unreachable", "41"]
    await router.start()
    await tab.wait_for("#state", "serving")
    assert await tab.texts("#notice, .stale") == []


@pytest.mark.parametrize(
    ("act", "reason"),
    [(hang, "no answer in"), (answer(502, {}), "HTTP 502"), (answer(200, []), "not a router's")],
)
async def test_it_says_what_is_wrong_with_an_answer(tab, router, act, reason):
    router.instead = act
    await tab.open(router.url)
    await tab.wait_for("#notice", reason)
    assert await tab.texts("#fleet") == []


async def test_it_says_when_the_fleet_cannot_serve(tab, router):
    router.status["first_token_ms"] = dict.fromkeys(["prefill", "handoff", "decode"])
    await tab.open(router.url)
    pair = router.status["engines"]
    for state, engines, notice in [
        ("serving", [], "has no engines"),
        ("starting", [engine("decode", state="starting")], "are starting"),
        ("serving", [engine("decode", state="down")], "No engine is ready"),
        ("serving", [engine("decode")], "No prefill engine is ready"),
        ("serving", [*pair, engine("decode", 1, state="down")], "decode-1.test:8100 is down"),
        ("draining", [engine("decode")], "is draining"),
    ]:
        router.status.update(state=state, engines=engines)
        await tab.wait_for("#notice", notice)
    mismatch = {"prefill": ["p"], "decode": ["d"], "text": "dtype differs"}
    router.status.update(state="serving", mismatches=[mismatch])
    await tab.wait_for("#notice", "Handoffs are refused: dtype differs.")


async def test_1000_engines_fit_any_screen_with_trouble_on_top(tab, router):
    engines = [engine(role, number) for role in ("prefill", "decode") for number in range(500)]
    engines[0].update(url="http://" + "long" * 50, models=["long" * 50], requests=123_456_789)
    engines[-1].update(state="down")
    router.status.update(engines=engines, faults=[{"age_s": 1, "engine": None, "text": "x" * 500}])
    router.status.update(REUSE, requests=1_234_567_890, handoffs=123_456_789, errors=123_456)
    with_history(router)
    await tab.open(router.url)
    await tab.wait_for("#charts")
    assert await tab.texts("#ready") == ["999 of 1,000"]
    assert len(await tab.texts(".engines .url")) == 200
    assert await tab.texts(".unlisted") == ["And 400 more, which the filter finds."] * 2
    assert (await tab.texts("#decode .url"))[0] == engines[-1]["url"]
    for width in (320, 700, 1150, 1280):
        await tab.display(width)
        assert await tab.evaluate(f"{FITS} && {NO_SIDE_SCROLL}"), width
        assert await tab.evaluate(BROKEN_TEXTS) == [], width

    await tab.evaluate("document.getElementById('filter').focus()")
    await tab.enter("Decode-420")
    assert await tab.texts(".engines .url") == [engine("decode", 420)["url"]]
    assert await tab.texts(".unlisted") == ["None matches the filter."]


async def test_it_follows_the_colour_scheme(tab, router):
    await tab.open(router.url)
    await tab.wait_for("#state", "serving")
    background = "getComputedStyle(document.body).backgroundColor"
    light = await tab.evaluate(background)
    await tab.display(1400, "dark")
    assert await tab.evaluate(background) != light
