"""The per-pixel stages: from an encoded frame to candidate spots and their patches."""
