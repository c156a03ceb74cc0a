"""Keeping keys, signed URLs and media links out of text and logs."""
