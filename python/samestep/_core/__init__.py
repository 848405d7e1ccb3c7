"""What every other package may use: files, paths, secrets and the terminal."""
