"""`--backend torch`: a version's description, run on PyTorch."""
