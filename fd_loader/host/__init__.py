"""The process that we run in: its memory, its cores, its forks and its progress bar."""
