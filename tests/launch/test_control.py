"""With no secret set, an order proves the user's key file without giving it away."""

import io
import os
import time

import httpx
import msgspec
import pytest
from aiohttp import web

from kvferry.errors import ConfigError
from kvferry.launch.control import send_order
from kvferry.launch.display import Display
from kvferry.launch.up import _choose_secret
from kvferry.protocol import signatures
from kvferry.router import admin
from kvferry.router.api.errors import ApiError
from kvferry.router.guards import RecentOrders, control_token
from kvferry.transfer.secret import key_file, load_secret
from tests.cli.running import options_of_up, run
from tests.router.stubs import Rig, answer


@pytest.fixture(autouse=True)
def no_secret(monkeypatch):
    monkeypatch.delenv("KVFERRY_SECRET", raising=False)


@pytest.fixture
async def rig():
    async with Rig() as rig:
        await rig.start(secret=load_secret().key)
        yield rig


@pytest.mark.slow
def test_the_user_controls_a_local_up_and_nobody_else_does(up, fake_vllm, tmp_path, monkeypatch):
    command = up("--workers", 2, env=fake_vllm)
    command.wait_serving()
    engine = command.engines()[0]["url"]
    assert run("role", engine, "decode", "--url", command.url)[0] == 0
    undo = msgspec.json.encode({"url": engine, "draining": False})
    signature = signatures.sign(load_secret().key, admin.PATH, undo, time.time())
    earlier = {"Authorization": f"Bearer {signature}"}
    assert run("drain", engine, "--url", command.url)[0] == 0
    assert httpx.post(command.url + admin.PATH, content=undo, headers=earlier).status_code == 409
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
    code, output = run("drain", engine, "--undo", "--url", command.url)
    assert code == 1 and "does not use your key file" in output
    assert [command.engines()[0][key] for key in ("role", "state")] == ["decode", "drained"]


async def test_a_server_that_is_named_by_mistake_can_give_no_other_order(rig):
    stranger, order = rig.prefill, {"url": rig.decode.url}
    stranger.script.append(answer(401, {"error": {"message": "who?"}}))
    with pytest.raises(ConfigError, match="who"):
        await send_order(stranger.url, admin.PATH, order, 30)
    [overheard], [body], key = stranger.headers, stranger.raw_bodies, load_secret().key
    assert key.decode() not in str(overheard) and control_token(key) not in str(overheard)

    async def status(path, data, token=overheard["Authorization"]):
        async with rig.http.post(path, data=data, headers={"Authorization": token}) as response:
            return response.status

    assert await status(admin.PATH, body) == 200
    assert await status(admin.PATH, body[:-1] + b',"draining":true}') == 401
    assert await status(admin.ADAPTERS_PATH, body) == 401
    old = signatures.sign(key, admin.PATH, body, int(time.time()) - 60)
    for token in (old, "signed.", "signed.x.y.z"):
        assert await status(admin.PATH, body, f"Bearer {token}") == 401
    assert len(rig.pool.ready()) == 2


async def test_a_released_router_gets_its_token_only_if_it_is_the_users_own(rig, monkeypatch):
    async def as_released(request):
        if request.headers["Authorization"] == f"Bearer {control_token(load_secret().key)}":
            return web.json_response("done")
        return web.json_response({"error": {"code": "invalid_secret", "message": "no"}}, status=401)

    rig.prefill.behave = as_released
    assert await send_order(rig.prefill.url, admin.PATH, {}, 30) == "done"
    monkeypatch.setattr("kvferry.launch.control.listener_owners", lambda _: {os.getuid(), 12345})
    with pytest.raises(ConfigError, match="no"):
        await send_order(rig.prefill.url, admin.PATH, {}, 30)


@pytest.mark.parametrize("is_later_signed", [True, False])
@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ({"url": "http://a:1", "draining": True}, {"url": "http://a:1/", "draining": False}),
        ({"url": "http://a:1", "role": "decode"}, {"url": "http://a:1", "role": "listed"}),
        ({"name": "a", "path": "/a"}, {"name": "a", "unload": True}),
    ],
)
def test_a_repeated_order_cannot_undo_a_later_one(monkeypatch, earlier, later, is_later_signed):
    def admit(body, signed_s):
        orders.admit(msgspec.json.encode(body), signed_s)

    orders = RecentOrders()
    monkeypatch.setattr("time.time", lambda: 100)
    admit(earlier, 98)
    admit(later, 99 if is_later_signed else None)
    # Commands that run at once may arrive in any order.
    for harmless in (later, {"url": "http://a:1"}, {"url": "http://b:1", "draining": True}):
        admit(harmless, 97)
    with pytest.raises(ApiError, match="a later order"):
        admit(earlier, 98)
    monkeypatch.setattr("time.time", lambda: 200)  # The later order is forgotten by now.
    with pytest.raises(ApiError, match="not signed in the last"):
        admit(earlier, 98)
    admit(earlier, 200)


def test_a_user_without_a_home_gets_a_fleet_and_a_note(monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    options, output = options_of_up(), io.StringIO()
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert len(_choose_secret(options, Display(output))) == 64
    assert "cannot control this fleet: cannot use the key file" in output.getvalue()


def test_engines_read_a_binary_key_file_themselves(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    load_secret()
    key_file().write_bytes(bytes(range(32)))
    assert _choose_secret(options_of_up(), Display(io.StringIO())) is None


def test_discovery_on_ray_needs_a_secret_that_other_engines_can_have():
    with pytest.raises(ConfigError, match="set KVFERRY_SECRET"):
        _choose_secret(options_of_up("--ray", "--discovery=127.0.0.1:0"), Display(io.StringIO()))
