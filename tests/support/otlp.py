"""An OTLP receiver for both protocols. It is a process, since gRPC's threads do not bear a fork."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock

from tests.support.isolation import ROOT
from tests.support.waiting import wait_until

QUICK_EXPORTS = {"OTEL_BSP_SCHEDULE_DELAY": "20"}
CLIENT_SPAN = "b7ad6b7169203331"


def traceparent(trace_id, sampled=True):
    return {"traceparent": f"00-{trace_id}-{CLIENT_SPAN}-0{sampled:d}"}


@dataclass
class Span:
    trace_id: str
    id: str
    parent: str
    name: str
    service: str
    start_ns: int
    end_ns: int
    has_failed: bool
    attributes: dict
    children: list = field(default_factory=list, repr=False)

    def all(self, name=None):
        """Itself and the spans beneath it, each before its children."""
        own = [self] if name in (None, self.name) else []
        return own + [found for child in self.children for found in child.all(name)]

    def outline(self, depth=0):
        """A line for each span. One that has failed has its error's type."""
        error = f" !{self.attributes.get('error.type')}" if self.has_failed else ""
        lines = (child.outline(depth + 1) for child in self.children)
        return "".join([f"{'  ' * depth}{self.name}{error}\n", *lines])


class Collector:
    def __init__(self, folder):
        self.file = folder / "spans.jsonl"
        self.file.touch()
        words = [sys.executable, "-m", __name__, self.file]
        self._process = subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        self.grpc_url, self.http_url = self._process.stdout.readline().split()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def spans(self, trace_id):
        spans = (Span(**json.loads(line)) for line in self.file.read_text().split("\n")[:-1])
        return sorted((one for one in spans if one.trace_id == trace_id), key=lambda s: s.start_ns)

    def tree(self, trace_id, is_whole=lambda root: True, parent=CLIENT_SPAN, has_orphans=False):
        """Waits until all of the trace's spans hang from one root, and `is_whole` of that.

        Orphans are those of a killed engine, whose parents had not ended.
        """

        def connected():
            by_id, roots = {one.id: one for one in self.spans(trace_id)}, []
            for one in by_id.values():
                (by_id[one.parent].children if one.parent in by_id else roots).append(one)
            self._roots = roots = [one for one in roots if one.parent == parent or not has_orphans]
            return [root.parent for root in roots] == [parent] and is_whole(roots[0])

        try:
            wait_until(connected, "a whole trace", 30, 0.02)
        except TimeoutError:
            raise AssertionError("".join(root.outline() for root in self._roots)) from None
        return self._roots[0]


def _serve(path):
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as stubs

    lock = Lock()

    def values(attributes):
        return {
            one.key: getattr(one.value, kind) if kind != "array_value" else str(one.value)
            for one in attributes
            if (kind := one.value.WhichOneof("value"))
        }

    def lines(request):
        for batch in request.resource_spans:
            source = values(batch.resource.attributes)["service.name"]
            for one in (span for scope in batch.scope_spans for span in scope.spans):
                ids = one.trace_id.hex(), one.span_id.hex(), one.parent_span_id.hex()
                times = one.start_time_unix_nano, one.end_time_unix_nano
                has_failed = one.status.code == one.status.STATUS_CODE_ERROR
                span = Span(*ids, one.name, source, *times, has_failed, values(one.attributes))
                yield json.dumps(vars(span)) + "\n"

    class OverGrpc(stubs.TraceServiceServicer):
        def Export(self, request, _):
            with lock, path.open("a") as file:
                file.writelines(lines(request))
            return service.ExportTraceServiceResponse()

    class OverHttp(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            OverGrpc().Export(service.ExportTraceServiceRequest.FromString(body), None)
            self.send_response_only(200)
            self.end_headers()

    server = grpc.server(ThreadPoolExecutor(4))
    stubs.add_TraceServiceServicer_to_server(OverGrpc(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    http = ThreadingHTTPServer(("127.0.0.1", 0), OverHttp)
    print(f"http://127.0.0.1:{port} http://127.0.0.1:{http.server_port}/v1/traces", flush=True)
    http.serve_forever()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
