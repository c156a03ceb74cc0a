"""Our exceptions, and the words in them."""
