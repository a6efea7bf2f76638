"""A small trace in each format. All have the same three requests, and prefixes where they can."""

import json

TIMES_S, PROMPTS, OUTPUTS, SHARED = [0, 1.5, 4], [1100, 1700, 600], [10, 20, 30], [0, 1024, 512]
HASHES = [0, 1, 2], [0, 1, 3, 4], [0, 5]
ROWS = list(zip(TIMES_S, PROMPTS, OUTPUTS, HASHES, strict=True))


def json_lines(records):
    return "".join(f"{json.dumps(one)}\n" for one in records)


def mooncake(rows=ROWS):
    return json_lines(
        {"timestamp": 1000 * at_s, "input_length": size, "output_length": out, "hash_ids": hashes}
        for at_s, size, out, hashes in rows
    )


def agent(**fields):
    turns = [{"t": t, "in": size, "out": out, "hash_ids": hashes} for t, size, out, hashes in ROWS]
    return json_lines([{"block_size": 512, "requests": turns} | fields])


def azure():
    rows = (f"2023-11-16 18:17:{at_s:010.7f},{size},{out}\n" for at_s, size, out, _ in ROWS)
    return "TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(rows)


def request_log():
    """The request that began first ended last."""
    return json_lines(
        {
            "time": 1.8e9 + 20 - at_s,
            "route": "/v1/chat/completions",
            "total_ms": 1000 * (20 - 2 * at_s),
            "prompt_tokens": size,
            "completion_tokens": out,
            "prefixes": {f"k{one}": min(512 * at, size) for at, one in enumerate(hashes, 1)},
        }
        for at_s, size, out, hashes in reversed(ROWS)
    )
