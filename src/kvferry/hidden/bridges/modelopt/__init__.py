"""A dataset for NVIDIA ModelOpt's EAGLE and DFlash trainers."""

from kvferry.hidden.bridges.modelopt.dataset import KVFerryDataset

__all__ = ["KVFerryDataset"]
