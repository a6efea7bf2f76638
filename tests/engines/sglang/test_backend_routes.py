from tests.support.routes import routes_in_source, unaccounted


def test_the_router_serves_or_withholds_every_route_of_sglang():
    routes = routes_in_source("sglang", "srt/entrypoints")
    assert {("PUT", "/generate"), ("POST", "/api/chat"), ("GET", "/v1/loads")} <= routes
    assert unaccounted(routes) == []
