"""An encoder as data, and its forward pass. Only numpy is needed here."""
