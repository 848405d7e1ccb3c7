"""From a recipe to a running engine: what `train`, `eval` and `plan` share."""
