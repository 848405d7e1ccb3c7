"""Writes runs as one HTML file that needs no server and no network.

The page holds every step of every metric in FP32, at most 20 MB of rollouts, and each recipe
without its secrets. Its content security policy runs only the page's own script and forbids every
request. An unfinished last line of a log is left out, and any other damage is refused.
"""
