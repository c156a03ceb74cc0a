"""Secrets to plant. Each holds `SECRET`, so one search tells whether any survived."""

SECRET = "Zk3vQ8mW1xT5bN7cR2dY"

KEY = f"sume_live_{SECRET}"
OPAQUE = f"gateway.{SECRET}"  # of no known shape: hidden only by where it stands, or once learned
MEDIA_URL = f"https://media.sume.com/artifacts/artf_{SECRET}/video.mp4"
SIGNED_URL = f"https://r2.example/in.png?X-Amz-Expires=900&X-Amz-Signature={SECRET}"
