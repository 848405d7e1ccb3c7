"""Splits what a model wrote into reasoning, text and tool calls."""
