"""What Transformers computes for the same tokens."""

import functools

import torch


@functools.cache
def load(model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


@torch.no_grad()
def check_sample(model, sample, token_ids, right=None):
    """Each row of each layer is within 1e-4 of Transformers', relative to that row's size.

    `right` are Transformers' hidden states, if they are not the plain model's.
    """
    assert sample.token_ids.tolist() == list(token_ids)
    body = load(str(model)).model
    right = right or body(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
    assert sample.hidden_states.shape == (len(token_ids), len(sample.layer_ids), right[0].shape[2])
    for states, layer in zip(sample.hidden_states.unbind(1), sample.layer_ids, strict=True):
        # Transformers' last has been through the final norm.
        ours = body.norm(states) if layer == len(right) - 1 else states
        error = (ours - right[layer][0]).norm(dim=1) / right[layer][0].norm(dim=1)
        assert error.max() < 1e-4, f"layer {layer}, token {error.argmax()} of {len(token_ids)}"
