"""DPA2: initial features as in DPA1, refined by layers that pass messages between atoms."""
