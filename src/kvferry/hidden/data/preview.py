"""A record as the model will see it: its text, cut where the loss mask changes."""

from itertools import pairwise

from kvferry.hidden.data.loss_mask import common_prefix_length
from kvferry.hidden.data.records import Tokens
from kvferry.hidden.data.tokenizers import Tokenizer
from kvferry.hidden.errors import BadSample


def masked_texts(tokens: Tokens, tokenizer: Tokenizer) -> list[tuple[str, bool]]:
    """Each run of text, and whether it is trained on. With no mask, everything is."""
    ids, mask = tokens.ids, tokens.loss_mask or [True] * len(tokens.ids)
    if not ids or max(ids) >= 2**31:
        raise BadSample("it has no tokens, or a token id that is out of range")
    starts = [at for at in range(len(ids)) if at == 0 or mask[at] != mask[at - 1]]
    whole = tokenizer.decode(ids)
    # A run decoded alone could lose its leading space, or half of a character.
    cuts = [common_prefix_length(whole, tokenizer.decode(ids[:at])) for at in starts[1:]]
    spans = pairwise([0, *cuts, len(whole)])
    return [(whole[start:stop], mask[at]) for (start, stop), at in zip(spans, starts, strict=True)]
