"""The call by name, which reads each feature's input, packs one batch and splits the output."""
