"""Builds the C data path and the router's C loops. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup


def native(package):
    folder = Path("src/kvferry", package, "native")
    return Extension(
        f"kvferry.{package}._native",
        sources=sorted(map(str, folder.glob("*.c"))),
        depends=sorted(map(str, folder.glob("*.h"))),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-Wall", "-Wextra"],
        py_limited_api=True,
    )


setup(
    ext_modules=[native("transport"), native("router")],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
