"""A model as plain data: reading files into immutable nodes, and checking what is fed to it."""
