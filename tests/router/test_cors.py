"""Pages of other origins: what they are told, and what a real browser makes of it."""

import json

import pytest
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware

from kvferry.errors import ConfigError
from kvferry.router import Settings
from tests.router.raw_http import JSON, exchange, request
from tests.router.stubs import CHAT, END, ROLE, TOKEN, Rig, answer
from tests.router.telemetry.page.browser import new_tab
from tests.router.telemetry.page.conftest import browser  # noqa: F401

PAGE, OTHER = "https://chat.example", "https://other.example"


def preflight(origin=PAGE, method="POST", names="authorization, Content-Type"):
    asked = [("Access-Control-Request-Method", method), ("Access-Control-Request-Headers", names)]
    return [("Origin", origin), *asked]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"allowed_origins": ("*",)},
        {"allowed_origins": ("*",), "allow_credentials": True},
        {"allowed_origins": (PAGE,), "allowed_methods": ("POST",)},
        {"allowed_origins": (PAGE,), "allowed_headers": ("Authorization",)},
    ],
    ids=str,
)
async def test_a_preflight_needs_no_key_and_gets_what_vllms_middleware_gives(rig, settings):
    await rig.start(api_key="key", **settings)
    ours = Settings(**settings)
    theirs = CORSMiddleware(
        None,
        ours.allowed_origins,
        ours.allowed_methods,
        ours.allowed_headers,
        ours.allow_credentials,
    )
    for asked in (preflight(), preflight(OTHER), preflight(method="GET"), preflight(names="x-a")):
        reply = await exchange(rig.url, request("OPTIONS", CHAT, asked))
        expected = theirs.preflight_response(Headers(dict(asked)))
        assert reply.status == expected.status_code
        if reply.status == 400:
            assert "--allowed-" in reply.json()["error"]["message"]
            continue
        for name in ("allow-origin", "allow-credentials", "max-age"):
            name = f"access-control-{name}"
            assert reply.headers.get(name) == expected.headers.get(name)
    assert not rig.prefill.headers


async def test_no_page_may_post_without_a_preflight_or_read_the_fleet(rig):
    await rig.start(allowed_origins=("*",), allow_credentials=True)
    for kind in ([], [("Content-Type", "text/plain; application/json")]):
        reply = await exchange(rig.url, request("POST", CHAT, [("Origin", PAGE), *kind], b"{}"))
        assert (reply.status, reply.json()["error"]["code"]) == (400, "invalid_content_type")
    assert not rig.prefill.headers
    for path in ("/status", "/metrics", "/%73tatus", "/control/engine"):
        assert (await exchange(rig.url, request("OPTIONS", path, preflight()))).status == 400
        reply = await exchange(rig.url, request("GET", path, [("Origin", PAGE)]))
        assert "access-control-allow-origin" not in reply.headers
    reply = await exchange(rig.url, request("POST", CHAT, [("Origin", "\udcff"), JSON], b"{}"))
    assert reply.status == 200 and "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize("origins", [PAGE, [1], ["a\r\nb: c"]])
def test_origins_must_be_a_list_of_what_a_header_can_carry(origins):
    with pytest.raises(ConfigError, match="--allowed-origins"):
        Settings(allowed_origins=origins)


async def fetch(tab, url, **options):
    """The status and text that the page's script gets, or None if the browser withholds them."""
    script = (
        f"fetch({json.dumps(url)}, {json.dumps(options)})"
        ".then(async reply => [reply.status, await reply.text()], () => null)"
    )
    reply = await tab.call(
        "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
    )
    return reply["result"].get("value")


@pytest.mark.slow
async def test_a_browser_calls_the_router_from_an_allowed_origin_only(browser):  # noqa: F811
    async with Rig() as rig, new_tab(browser) as tab:
        allowed, other = await rig.add_stub(), await rig.add_stub()
        await rig.start(api_key="key", allowed_origins=(allowed.url,))
        url, body = rig.url + CHAT, json.dumps({"stream": True})
        post = {"method": "POST", "body": body}
        headers = {"Content-Type": "application/json", "Authorization": "Bearer key"}

        async def visit(site):
            site.health = answer(200, site.url)
            await tab.open(f"{site.url}/health")
            await tab.wait_for("body", site.url)

        await visit(other)
        assert await fetch(tab, url, **post, headers=headers) is None
        assert not rig.prefill.headers

        await visit(allowed)
        assert await fetch(tab, url, **post, headers=headers) == [
            200,
            (ROLE + TOKEN + END).decode(),
        ]
        status, text = await fetch(tab, url, **post, headers=headers | {"Authorization": "none"})
        assert status == 401 and "invalid_api_key" in text
        assert (await fetch(tab, f"{rig.url}/v1/models", headers=headers))[0] == 200
        assert await fetch(tab, f"{rig.url}/status", headers=headers) is None

        async with Rig() as keyless:
            await keyless.start()
            await fetch(tab, keyless.url + CHAT, **post, mode="no-cors")
            assert (await keyless.metrics())["requests_total", CHAT, "400"] == 1
            assert not keyless.prefill.headers
