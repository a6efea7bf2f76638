"""One greedy request in each of the four APIs, through its official client."""

import inspect

TEXT = "Tell me about ferries. " * 30  # More than one block of the cache.
MESSAGES = [{"role": "user", "content": TEXT}]
APIS = ("completions", "chat", "responses", "messages")

_DEFAULTS = {
    "completions": {"prompt": TEXT, "max_tokens": 8},
    "chat": {"messages": MESSAGES, "max_tokens": 8},
    "responses": {"input": TEXT, "max_output_tokens": 8},
    "messages": {"messages": MESSAGES, "max_tokens": 8},
}


def asking(api, stream=False, **fields):
    """A function of `Clients`. Fields that the official client lacks go as its `extra_body`."""
    fields = {"model": "tiny", "temperature": 0, "stream": stream} | _DEFAULTS[api] | fields
    if stream and api in ("completions", "chat"):
        fields.setdefault("stream_options", {"include_usage": True})

    def ask(clients):
        create = _resource(clients, api).create
        known = inspect.signature(create).parameters
        extra = {name: value for name, value in fields.items() if name not in known}
        return create(**{name: fields[name] for name in fields.keys() - extra}, extra_body=extra)

    return ask


def usage_of(reply):
    """The last usage in a reply or in its events."""
    events = reply if isinstance(reply, list) else [reply]
    return [usage for one in events if (usage := one.get("response", one).get("usage"))][-1]


def prompt_tokens(reply):
    usage = usage_of(reply)
    names = "prompt_tokens input_tokens cache_read_input_tokens cache_creation_input_tokens"
    return sum(usage.get(name, 0) for name in names.split())


def cached_tokens(reply):
    usage = usage_of(reply)
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


def all_but_the_last(reply):
    """What a cold prompt pulls: decode computes the last token itself, to get its logits."""
    return prompt_tokens(reply) - 1


def _resource(clients, api):
    if api == "messages":
        return clients.anthropic.messages
    return clients.openai.chat.completions if api == "chat" else getattr(clients.openai, api)
