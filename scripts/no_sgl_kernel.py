"""Installed as `sgl_kernel` where there is no GPU. It can be imported, and every call raises.

SGLang imports its kernels even where it runs plain torch in their place.
"""

import importlib.abc
import importlib.machinery
import sys

__path__ = []


def _attribute(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_args, **_kwargs):
        raise NotImplementedError(f"sgl_kernel.{name}: this environment has no compiled kernels")

    return missing


class _Submodules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        # SGLang does more with `scalar_type` than import it, and has a stand-in of its own.
        if name.startswith(f"{__name__}.") and not name.endswith(".scalar_type"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = _attribute


__getattr__ = _attribute
sys.meta_path.append(_Submodules())
