"""Moving messages between sockets and processes. Nothing here classifies or stores a frame."""
