"""Aliases, layers that depend on a draft, and the weights that a status port names."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from kvferry.errors import ConfigError, TransferError
from kvferry.layout import Cache, Cuts, Layout
from kvferry.layout.description import RevisedTrait, Weights
from kvferry.layout.matching import check_covered, check_engines, match

TARGET = {"kv.0": Cuts(alias="layer0"), "aux": Cuts(alias="aux")}
DRAFT = TARGET | {
    "kv.1": Cuts(alias="draft", if_draft=True),
    "aux": Cuts(alias="aux", if_draft=True),
}
EITHER = DRAFT | {"short aux": Cuts(alias="aux", if_draft=False)}


def layout(cuts, is_released=False):
    traits = {"sizes": RevisedTrait("long" if "kv.1" in cuts else "short", "any")}
    if is_released:
        cuts, traits = dict.fromkeys(cuts, Cuts()), {"sizes": str(traits["sizes"])}
    layers = {name: np.zeros((2, 1, 1, 1, 4)) for name in cuts}
    return Layout.decode(Cache(layers, traits=traits, cuts=cuts).layout.encode())


def pulled(sender, receiver):
    check_engines([sender], [receiver])
    check_covered(receiver, [found := match(receiver, sender)])
    return {receiver.layers[at][1].name for one in found.own_slices for at in one.layers}


def test_a_receiver_takes_the_layers_that_fit_the_sender():
    assert pulled(layout(TARGET), layout(EITHER)) == {"kv.0", "short aux"}
    assert pulled(layout(DRAFT), layout(EITHER)) == DRAFT.keys()


def test_a_released_peer_is_matched_by_name_and_by_the_traits_that_it_has():
    assert pulled(layout(DRAFT, is_released=True), layout(EITHER)) == DRAFT.keys()
    assert pulled(layout(DRAFT), layout(DRAFT, is_released=True)) == DRAFT.keys()
    with pytest.raises(TransferError, match="sizes is 'short' at the sender and 'long' here"):
        pulled(layout(TARGET, is_released=True), layout(EITHER))


@pytest.mark.parametrize("cuts", [{"a": "x", "b": "x"}, {"a": "x", "b": ""}], ids=str)
def test_aliases_must_tell_all_layers_apart(cuts):
    with pytest.raises(ConfigError, match="an alias of its own"):
        layout({name: Cuts(alias=alias) for name, alias in cuts.items()})


@pytest.mark.parametrize(
    ("cuts", "sent", "message"),
    [
        (TARGET, Weights("a", None, ""), None),
        (DRAFT, Weights("a", "d", ""), None),
        (DRAFT, msgspec.UNSET, None),
        (DRAFT, Weights("a", "other", ""), "the draft's weights is 'other' at the sender and 'd'"),
        (TARGET, Weights("b", None, ""), "the weights is 'b' at the sender and 'a' here"),
        (TARGET, Weights("a", None, "fp8"), "configuration is 'fp8' at the sender"),
        (TARGET, Weights(None, None, ""), "updated at the sender, and have no weight_version"),
    ],
)
def test_weights_are_compared_as_a_binding_would(cuts, sent, message):
    senders = [replace(layout(cuts), weights=sent)]
    receivers = [replace(layout(EITHER), weights=Weights("a", "d", ""))]
    if message is None:
        check_engines(senders, receivers)
    else:
        with pytest.raises(TransferError, match=message):
            check_engines(senders, receivers)
