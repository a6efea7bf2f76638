from tests.support.routes import routes_in_source, unaccounted


def test_the_router_serves_or_withholds_every_route_of_vllm():
    routes = routes_in_source("vllm", "entrypoints")
    assert {("POST", "/v1/embeddings"), ("POST", "/inference/v1/abort_requests")} <= routes
    assert unaccounted(routes | {("POST", "/v1/new")}) == [("POST", "/v1/new")]
