"""`samestep plan`, and the check of memory that training begins with."""
