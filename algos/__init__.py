"""One self-contained training script per algorithm."""
