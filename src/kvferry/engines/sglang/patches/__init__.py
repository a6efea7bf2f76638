"""All that touches SGLang: its backend's classes, its requests and pools, and our hooks.

SGLang has no registry of backends, tells one nothing of a request but its room, and calls more of
it than its base classes declare. A new version of SGLang needs a review of this package alone.
"""

from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
from sglang.srt.disaggregation import utils
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from kvferry.engines.sglang import BACKEND_NAME
from kvferry.engines.sglang.patches import messages
from kvferry.engines.sglang.patches.hooks import HOOKS


def install() -> None:
    backends = utils.TransferBackend  # An enum, which Python gives no way to extend.
    member = object.__new__(backends)
    member._name_, member._value_ = BACKEND_NAME.upper(), BACKEND_NAME
    backends._value2member_map_[BACKEND_NAME] = backends._member_map_[member._name_] = member
    add_disagg_transfer_backend_choices([BACKEND_NAME])
    HOOKS.update(messages.HOOKS)  # The backend refuses to start if any of them is not in place.
    for target, hook in HOOKS.items():
        HookRegistry.register(target, hook, HookType.AROUND)
