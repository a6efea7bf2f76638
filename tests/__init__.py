"""A package, so that an engine can import a class from a test module by its name."""
