"""Data files: reading their rows, finding their columns, and writing predictions beside them."""
