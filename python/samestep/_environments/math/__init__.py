"""The math checker: what a reply shows, its final answer, and whether that is the reference."""
