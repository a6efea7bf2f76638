"""Trains with SpecForge, SGLang's draft trainer, on the hidden states of capture engines."""
