"""Stubs that speak as SGLang 1.0.1 does under disaggregation, and fail on order.

A token is a character, and the next one depends on all before it, so a wrong resume shows.
"""

import asyncio
import json
import zlib
from collections import defaultdict, deque

from aiohttp import web

from tests.router.scripts import event
from tests.router.stubs import DONE, QUICK_PROBES, Rig, Stub, answer, drop, stream

BOOTSTRAP_PORT = 8998
CURRENT_BACKEND = 'kvferry_quarantined_blocks{dp_rank="0"} 0.0\n'
FAILED = "Decode transfer failed for request rank=0 with exception kvferry checksum: piece 3"


def error(status, message):
    return {"object": "error", "message": message, "type": "x", "param": None, "code": status}


def error_event(status, message):
    return f"data: {json.dumps({'error': error(status, message)})}\n\n".encode()


def continued(prompt, count, salt=0):
    text = prompt
    for _ in range(count):
        text += chr(ord("a") + zlib.crc32(text.encode(), salt) % 26)
    return text[len(prompt) :]


def templated(messages):
    return "".join(f"<{one['content']}>" for one in messages)


class SglangStub(Stub):
    def __init__(self, host, mode, rooms):
        super().__init__(host)
        self.info = {"disaggregation_mode": mode, "disaggregation_bootstrap_port": BOOTSTRAP_PORT}
        self.key = None
        self.metrics = "#\nsglang:token_usage 0.25\n" + CURRENT_BACKEND
        self.cuts = deque()  # After how many events each of the next streams breaks.
        self.salts = deque()  # For the next answers, which then differ as samples do.
        self.holds = deque()  # After how many events each of the next streams waits, and for what.
        self.held = False
        self._mode, self._rooms = mode, rooms

    async def _list_models(self, request):
        cards = [{"id": model, "owned_by": "sglang"} for model in self.models]
        return self._guarded(request, {"data": cards})

    def _guarded(self, request, body):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        return web.json_response(body)

    async def _generate(self, request):
        if request.path == "/ready":
            return await self.health(request)
        if request.path == "/server_info":
            return self._guarded(request, self.info)
        body = await request.json()
        if request.path == "/tokenize":
            text = body.get("prompt") or templated(body["messages"])
            return web.json_response({"tokens": list(map(ord, text))})
        if request.path == "/detokenize":
            return web.json_response({"text": "".join(map(chr, body["tokens"]))})
        return await super()._generate(request)

    async def behave(self, request):
        body = await request.json()
        if request.path == "/generate":
            return await self._answer_generate(request, body)
        is_chat = "messages" in body
        prompt = body.get("input_ids") or body.get("prompt", "")
        if body.get("n", 1) != 1 or (is_chat and body.get("stream") and "return_token_ids" in body):
            return await answer(400, error(400, "not supported"))(request)
        if not prompt and not is_chat:
            return await answer(400, error(400, f"Invalid: {{'input': {body!r}}}"))(request)
        await self._rooms[body["bootstrap_room"]].wait()
        prompt = prompt or templated(body["messages"])
        prompt = prompt if isinstance(prompt, str) else "".join(map(chr, prompt))
        count = 1 if self._mode == "prefill" else body.get("max_tokens", 16)
        text = continued(prompt, count, self.salts.popleft() if self.salts else 0)
        head = {"id": body.get("rid", str(body["bootstrap_room"])), "created": 1, "model": "stub"}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        usage |= {"total_tokens": len(prompt) + count, "prompt_tokens_details": None}
        if not body.get("stream"):
            choice = {"index": 0, "text": text, "finish_reason": "length"}
            return web.json_response(head | {"choices": [choice], "usage": usage})
        choices = _chat(text) if is_chat else _completion(prompt, text, "return_token_ids" in body)
        steps = [event(head | {"choices": [{"index": 0} | choice]}) for choice in choices]
        steps += [event(head | {"choices": [], "usage": usage})] * ("stream_options" in body)
        return await self._stream(steps)(request)

    async def _answer_generate(self, request, body):
        await self._rooms[body["bootstrap_room"]].wait()
        prompt = body.get("text") or "".join(map(chr, body["input_ids"]))
        count = body.get("sampling_params", {}).get("max_new_tokens", 16)
        text = continued(prompt, count, self.salts.popleft() if self.salts else 0)

        def reply(start, stop):
            ids = list(map(ord, text[start:stop]))
            meta = {"id": body.get("rid", str(body["bootstrap_room"])), "weight_version": "v"}
            meta |= {"prompt_tokens": len(prompt), "completion_tokens": stop, "finish_reason": None}
            meta |= {"output_token_logprobs": [[-1, one, None] for one in ids]}
            if stop == count:
                meta["finish_reason"] = {"type": "length", "length": count}
                meta["weight_versions"] = [{"version": "v", "start": 0, "end": count}]
            whole = {"text": text[start:stop], "output_ids": ids, "meta_info": meta}
            return whole | {"prompt_token_ids": list(map(ord, prompt))}

        if not body.get("stream"):
            return web.json_response(reply(0, count))
        is_incremental = self.info.get("incremental_streaming_output", False)
        steps = [event(reply(at * is_incremental, at + 1)) for at in range(count)]
        return await self._stream(steps)(request)

    def _stream(self, steps):
        steps = [*steps[: self.cuts.popleft()], drop] if self.cuts else [*steps, DONE]
        if self.holds:
            at, wait = self.holds.popleft()

            async def hold(request):
                self.held = True
                await wait(request)

            steps.insert(at, hold)
        return stream(*steps)


def _chat(text):
    deltas = [{"role": "assistant", "content": ""}, *({"content": letter} for letter in text)]
    said = [{"delta": delta, "finish_reason": None} for delta in deltas]
    return [*said, {"delta": {}, "finish_reason": "length"}]


def _completion(prompt, text, with_ids):
    choices = [{"text": letter, "finish_reason": None} for letter in text]
    choices[-1]["finish_reason"] = "length"
    if with_ids:
        for choice in choices:
            choice["token_ids"] = [ord(choice["text"])]
        choices[0]["prompt_token_ids"] = list(map(ord, prompt))
    return choices


class SglangRig(Rig):
    """Its first stubs are SGLang's, in the modes that are given. Later ones are vLLM's."""

    async def start(self, prefill=1, decode=1, modes=None, **settings):
        self._modes = deque(modes or ["prefill"] * prefill + ["decode"] * decode)
        self._rooms = defaultdict(lambda: asyncio.Barrier(2))
        await super().start(prefill, decode, probing=QUICK_PROBES, **settings)

    def new_stub(self, host):
        mode = self._modes.popleft() if self._modes else None
        return SglangStub(host, mode, self._rooms) if mode else Stub(host)

    async def streamed(self, path, **fields):
        """Each choice's text, and all chunks."""
        status, data = await self.ask(path, stream=True, **fields)
        assert status == 200 and data.endswith(DONE) and data.count(DONE) == 1, data
        chunks = [json.loads(part[6:]) for part in data.split(b"\n\n")[:-2]]
        texts = defaultdict(str)
        for choice in (choice for chunk in chunks for choice in chunk.get("choices", ())):
            texts[choice["index"]] += choice.get("delta", choice).get("content", "")
            texts[choice["index"]] += choice.get("text", "")
        return [texts[index] for index in range(len(texts))], chunks
