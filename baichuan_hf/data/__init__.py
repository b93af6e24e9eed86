"""Users' data files: one reader, and what the records mean to each command."""
