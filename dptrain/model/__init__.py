"""The models, which map a packed graph to an energy for each atom."""
