"""The servers that Berth is compared with, as their users would write them."""
