"""What users call: `load`, `Model`, and the ways to freeze, save and export one."""
