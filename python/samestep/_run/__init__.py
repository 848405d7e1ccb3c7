"""Turns a recipe into the engine's inputs, and trains, evaluates or plans with them."""
