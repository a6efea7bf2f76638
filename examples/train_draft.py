"""Train a small EAGLE-style draft head on a stream of hidden states, in minutes on a CPU.

    kvferry up HuggingFaceTB/SmolLM2-135M-Instruct --capture 1
    python examples/train_draft.py

Given the model's hidden states at one token, and the next token, the head guesses what the model
will say after that. Its accuracy is how often that guess is the model's own first choice.

The text is Python's documentation as it ships in the standard library (Python Software
Foundation, PSF License), unless --data names a file.
"""

import argparse
import re
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvferry import KVFerryError
from kvferry.hidden import HiddenStateClient, HiddenStateDataset, collate

SAMPLE_TOKENS = 128
BATCH_SIZE = 1
HOLD_OUT_EVERY = 10
DRAFT_VOCABULARY = 8192


class Draft(nn.Module):
    """Borrows the model's embeddings, last norm and output head, which stay frozen."""

    def __init__(self, model, planes, vocabulary):
        super().__init__()
        model.requires_grad_(False)
        self.embed, self.norm, self.head = model.model.embed_tokens, model.model.norm, model.lm_head
        self.vocabulary, self.small_head = vocabulary, self.head.weight[vocabulary]
        width = model.config.hidden_size
        self.mix = nn.Sequential(nn.Dropout(0.1), nn.Linear(planes * width, width))
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, batch):
        """For each position: the draft's last hidden state, and the model's own."""
        states, real = batch["hidden_states"].float(), batch["loss_mask"][:, 1:]
        # The last plane is what the draft has to predict. It sees the others, one token earlier.
        seen, wanted = states[:, :-1, :-1][real], states[:, 1:, -1][real]
        inputs = torch.cat([seen, self.embed(batch["input_ids"][:, 1:][real])[:, None]], dim=1)
        mixed = self.mix(F.rms_norm(inputs, inputs.shape[-1:]).flatten(1))
        return self.norm(mixed + self.mlp(mixed)), self.norm(wanted)

    def loss(self, batch):
        guess, wanted = self(batch)
        target = F.linear(wanted, self.small_head).softmax(-1)
        return F.cross_entropy(F.linear(guess, self.small_head), target)

    def hits(self, batch):
        """The model chooses from all of its tokens, so one that the draft lacks is a miss."""
        guess, wanted = self(batch)
        choice = self.vocabulary[F.linear(guess, self.small_head).argmax(-1)]
        return choice == self.head(wanted).argmax(-1)


def split(text, tokenizer, max_samples):
    """Training and held-out samples. A repeated paragraph is kept once, so they share none."""
    paragraphs = {" ".join(part.split()): part for part in re.split(r"\n\s*\n", text)}
    ids = tokenizer("\n\n".join(paragraphs.values()), verbose=False).input_ids
    starts = range(0, len(ids) - SAMPLE_TOKENS + 1, SAMPLE_TOKENS)
    samples = [ids[start : start + SAMPLE_TOKENS] for start in starts[:max_samples]]
    if len(samples) < HOLD_OUT_EVERY:
        raise SystemExit(f"there must be {HOLD_OUT_EVERY} samples or more, not {len(samples)}")
    held_out = samples[::HOLD_OUT_EVERY]
    del samples[::HOLD_OUT_EVERY]
    return samples, held_out


def commonest_tokens(samples):
    tokens, counts = torch.tensor(samples).unique(return_counts=True)
    return tokens[counts.argsort(descending=True, stable=True)[:DRAFT_VOCABULARY]]


def batches(dataset):
    return DataLoader(dataset, batch_size=BATCH_SIZE, collate_fn=collate)


@torch.no_grad()
def accuracy(draft, samples, url):
    draft.eval()
    with HiddenStateDataset(samples, url) as dataset:
        return torch.cat([draft.hits(batch) for batch in batches(dataset)]).float().mean().item()


def train(draft, samples, url, epochs):
    draft.train()
    optimizer = torch.optim.AdamW([p for p in draft.parameters() if p.requires_grad], lr=5e-4)
    with HiddenStateDataset(samples, url, shuffle=True) as dataset:
        loader = batches(dataset)
        steps = epochs * len(loader)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)
        for epoch in range(epochs):
            dataset.set_epoch(epoch)  # Nothing is stored: each epoch is computed and pulled anew.
            for step, batch in enumerate(loader, epoch * len(loader) + 1):
                loss = draft.loss(batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                if step % 50 == 0 or step == steps:
                    print(f"step {step} of {steps}: loss {loss.item():.2f}", flush=True)


def load_draft(name, url, samples):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with HiddenStateClient(url) as client:
        layer_ids = client.fetch(samples[0]).layer_ids
    if layer_ids[-1] != model.config.num_hidden_layers:
        raise SystemExit(f"the engine captures layers {layer_ids}: add `last` to its --layers")
    return Draft(model, len(layer_ids), commonest_tokens(samples))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="of kvferry's router")
    parser.add_argument("--data", type=Path, help="a UTF-8 text file to train on")
    parser.add_argument("--samples", type=int, default=200, help="how many to cut from the text")
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args(arguments)
    torch.manual_seed(0)
    started_s = time.monotonic()

    text = args.data.read_text("utf-8-sig") if args.data else "\n\n".join(topics.values())
    with HiddenStateClient(args.url) as client:
        name = client.info().root
    training, held_out = split(text, AutoTokenizer.from_pretrained(name), args.samples)
    print(f"{name}: {len(training)} samples of {SAMPLE_TOKENS} tokens, {len(held_out)} held out")
    draft = load_draft(name, args.url, training)

    print(f"held-out accuracy before: {accuracy(draft, held_out, args.url):.1%}", flush=True)
    train(draft, training, args.url, args.epochs)
    print(f"held-out accuracy after: {accuracy(draft, held_out, args.url):.1%}")
    print(f"took {time.monotonic() - started_s:.0f} s")


if __name__ == "__main__":
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))  # The engine needs cores too.
    try:
        main()
    except (KVFerryError, OSError, UnicodeError) as error:
        raise SystemExit(f"error: {error}") from None
