"""Multi-turn episodes with users' environments and tools, each in a process of its own."""
