"""The module that passes rewrite and the runtime runs: nodes, constants, types and signature."""
