"""The runner of the gate matrix: see recipes/matrix/README.md."""
