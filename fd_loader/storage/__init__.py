"""Where bytes lie: reading ranges of them, and writing files."""
