"""Which prefill and decode engines are compatible, as far as shows without a handoff. No I/O."""

from collections.abc import Iterator, Sequence

from kvferry.doctor.engines import EngineCheck
from kvferry.doctor.findings import Finding
from kvferry.router import Engine
from kvferry.router.telemetry.mismatches import find_mismatches
from kvferry.router.telemetry.status import Mismatch
from kvferry.transfer.secret import VARIABLE

_MAX_NAMED = 4


def compare_secrets(checks: Sequence[EngineCheck]) -> Iterator[Finding]:
    same = [check.engine.url for check in checks if check.shares_secret]
    others = [check.engine.url for check in checks if check.shares_secret is False]
    if same and others:
        text = f"the engines differ: this host's is accepted by {_few(same)}, not by {_few(others)}"
        yield Finding("fail", "secret", text, f"Give every engine and router the same {VARIABLE}.")
    elif others:
        # They may well agree with each other, which a test handoff shows.
        text = "the engines use a different secret than this host, so their ports were not checked"
        remedy = f"Set {VARIABLE} to theirs. `kvferry up --ray` generates one unless that is set."
        yield Finding("warn", "secret", text, remedy)


def compare_layouts(
    checks: Sequence[EngineCheck], reported: Sequence[Mismatch] = ()
) -> Iterator[Finding]:
    """`reported` comes from a router, which may have the secret that this process lacks."""
    serving = [check for check in checks if check.engine.role != "capture"]
    engines = [check.engine for check in serving if check.responds]
    found = find_mismatches(engines)
    found += [one for one in reported if all(one.text != ours.text for ours in found)]
    for one in found:
        text = f"no handoff from {_few(one.prefill)} to {_few(one.decode)}: {one.text}"
        remedy = "Run the same engine and model on both, with the same value for that setting."
        yield Finding("fail", "layouts", text, remedy)
    all_known = len(engines) == len(serving) and all(engine.info.layouts for engine in engines)
    if not found and all_known and choose_pairs(checks):
        yield Finding("ok", "layouts", "the prefill and decode engines' KV caches are compatible")


def find_unpaired(engines: Sequence[Engine]) -> Iterator[Finding]:
    """Engines whose model no engine of the other role serves. All models must be known."""
    for role, other in (("prefill", "decode"), ("decode", "prefill")):
        served = {model for engine in engines if engine.role == other for model in engine.models}
        for engine in engines:
            if engine.role == role and served.isdisjoint(engine.models):
                text = f"no {other} engine serves {_few(engine.models) or 'its model'}"
                text += f"; they serve {_few(sorted(served))}" if served else ""
                remedy = f"Add a {other} engine with the same model and --served-model-name."
                yield Finding("fail", f"{role} {engine.url}", text, remedy)


def choose_pairs(checks: Sequence[EngineCheck]) -> list[tuple[EngineCheck, EngineCheck, str]]:
    """Each engine with the first of the other role, and their model.

    Engines that have the same secret and weights as a third have the same as each other, so these
    few pairs cover all. Pairs with no engine in common would not.
    """
    groups: dict[tuple[str, str], dict[str, list[EngineCheck]]] = {}
    for check in checks:
        for model in check.engine.models if check.responds else ():
            roles = groups.setdefault((check.engine.kind, model), {})
            roles.setdefault(check.engine.role, []).append(check)
    pairs: dict[tuple[EngineCheck, EngineCheck], str] = {}
    for (_, model), roles in groups.items():
        if (prefills := roles.get("prefill")) and (decodes := roles.get("decode")):
            for decode in decodes:
                pairs.setdefault((prefills[0], decode), model)
            for prefill in prefills:
                pairs.setdefault((prefill, decodes[0]), model)
    return [(*pair, model) for pair, model in pairs.items()]


def _few(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
