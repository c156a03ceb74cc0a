"""How logic with no I/O is run: the steps that it yields, and the drivers that take them."""
