"""How we attach to httpx and httpx2. Their types go no further in than this package."""
