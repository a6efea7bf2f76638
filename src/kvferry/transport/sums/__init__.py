"""Checksums over pieces where they lie, alone or fused with a copy to or from a packed buffer."""

from kvferry.transport.base import Site
from kvferry.transport.sums.base import Copy, Sums
from kvferry.transport.sums.host import HostSums

__all__ = ["Copy", "Sums", "sums_for"]


def sums_for(site: Site) -> Sums:
    if site.device == "cpu":
        return HostSums()
    try:
        from kvferry.transport.sums.device import DeviceSums
    except ImportError as error:
        raise OSError(f"checksums on a device need Triton: pip install triton ({error})") from None
    return DeviceSums(site.views[0].array.device)
