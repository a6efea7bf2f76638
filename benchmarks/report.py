"""Results as Markdown tables."""


def table(*columns):
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)
