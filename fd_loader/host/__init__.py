"""The process that we run in: its memory, its forks, its log and its progress bar."""
