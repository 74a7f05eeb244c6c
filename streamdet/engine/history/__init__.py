"""What the engine keeps of its streams, events and episodes. See docs/history.md."""
