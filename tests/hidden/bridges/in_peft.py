"""Runs in a process that has PEFT."""

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


@torch.no_grad()
def hidden_states(model, adapter, token_ids):
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tuned = PeftModel.from_pretrained(base, adapter).eval()
    return tuned(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
