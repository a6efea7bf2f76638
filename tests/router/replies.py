"""Replies as plain data, without what differs between two runs of one engine.

That is ids, times, the last digits of a logprob, and how many tokens share one event of a stream.
"""

from collections.abc import Iterator

_IDS = {"id", "item_id", "call_id", "signature", "previous_response_id", "request_id"}
_TIMES = {"created", "created_at"}
_TEXTS = {"text", "content", "reasoning", "arguments", "delta", "thinking", "partial_json"}


def comparable(reply):
    if isinstance(reply, Iterator):
        reply = _joined([comparable(event) for event in reply])
    elif hasattr(reply, "to_dict"):
        reply = reply.to_dict(warnings=False)
    return _masked(reply)


def differences(ours, theirs, path=""):
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        for name in ours:
            yield from differences(ours[name], theirs[name], f"{path}.{name}")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif ours != theirs and not _only_rounding(ours, theirs):
        yield f"{path}: {ours!r} != {theirs!r}"


def _only_rounding(ours, theirs):
    return isinstance(ours, float) and isinstance(theirs, float) and abs(ours - theirs) < 1e-3


def _masked(value):
    if isinstance(value, list):
        return [_masked(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: "masked" if item and name in _IDS | _TIMES else _masked(item)
        for name, item in value.items()
    }


def _joined(events):
    """Each run of events that continue one another becomes one event."""
    numbers = [event.pop("sequence_number") for event in events if "sequence_number" in event]
    assert numbers == list(range(len(numbers)))
    if "choices" in events[0]:  # The choices of a stream interleave freely.
        events.sort(key=lambda event: [one["index"] for one in event["choices"]] or [len(events)])
    joined = []
    for event in events:
        if joined and _run_of(event) is not None and _run_of(event) == _run_of(joined[-1]):
            event = _add(joined.pop(), event)
        joined.append(event)
    return joined


def _run_of(event):
    if event.get("choices"):
        return event["choices"][0]["index"]
    if event.get("type") == "content_block_delta":
        return event["delta"]["type"]
    return event["type"] if event.get("type", "").endswith(".delta") else None


def _add(earlier, later, name=None):
    if earlier is None or later is None:
        return later if earlier is None else earlier
    if isinstance(later, dict):
        return {key: _add(earlier.get(key), later.get(key), key) for key in earlier | later}
    if name in ("choices", "tool_calls") and earlier and later:
        goes_on = earlier[-1]["index"] == later[0]["index"]
        if goes_on:
            return [*earlier[:-1], _add(earlier[-1], later[0]), *later[1:]]
    return earlier + later if isinstance(later, list) or name in _TEXTS else later
