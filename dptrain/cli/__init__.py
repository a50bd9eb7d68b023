"""The commands, one file each. torch is imported only after the input has been checked."""
