"""DPA3: features of atoms, edges and angles that update one another."""
