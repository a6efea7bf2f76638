"""Whether it is the sample or the fleet that is at fault."""

from kvferry.errors import KVFerryError, UsageError


class BadSample(UsageError):
    """No engine of this model can capture this input. Trying again cannot help."""


class CaptureError(KVFerryError):
    """A sample could not be had in time, or would not match the earlier ones."""


class Passing(Exception):
    """A fault after which the same call may succeed. The client never lets it out."""
