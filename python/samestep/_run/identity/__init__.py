"""Detects whether a resumed run has changed in ways that its recipe's keys do not show.

A checkpoint records digests of the rows, the rewards' code, the prompt files and the tokenizer.
"""
