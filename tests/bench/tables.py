def print_table(head, rows):
    """As Markdown, ready for the docs."""
    print("", *(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows)), sep="\n", flush=True)
